#include "fs/views/converted.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "format/files/file_name.h"
#include "format/safetensors/rewrite.h"

/* What transformers calls a model in each format. */
#define STANDARD_PICKLE "pytorch_model.bin"
#define STANDARD_STEM "model"

#define SUFFIX ".safetensors"
#define INDEX_SUFFIX ".safetensors.index.json"

/* Longer than a file's name may be, so that one which is too long shows. */
typedef struct converted_name {
    char text[NAME_MAX + 64];
} converted_name;

static converted_name stem_of(const wfs_fileset *fileset)
{
    converted_name stem;
    const char *name = strcmp(fileset->name, STANDARD_PICKLE) ? fileset->name : STANDARD_STEM;
    snprintf(stem.text, sizeof(stem.text), "%.*s", (int)wfs_stem_length(name), name);
    return stem;
}

/* The name of a shard, or of the index for the number after the last. */
static converted_name name_of(const wfs_fileset *fileset, size_t shard)
{
    converted_name name = stem_of(fileset);
    size_t length = strlen(name.text);
    if (shard < fileset->shard_count)
        snprintf(name.text + length, sizeof(name.text) - length, "-%05zu-of-%05zu" SUFFIX,
                 shard + 1, fileset->shard_count);
    else
        snprintf(name.text + length, sizeof(name.text) - length, INDEX_SUFFIX);
    return name;
}

static int build_shard(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    WFS_TRY(wfs_parsed_manifest(content->parsed, &manifest, error));
    return wfs_rewrite_layout(manifest, content->number, layout, error);
}

static int build_index(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    const wfs_fileset *fileset = content->parsed->fileset;
    WFS_AUTO(wfs_pool) pool = {0};
    const char **names = wfs_pool_new(&pool, fileset->shard_count * sizeof(*names));
    for (size_t i = 0; i < fileset->shard_count; i++)
        if (!names || !(names[i] = wfs_pool_string(&pool, name_of(fileset, i).text)))
            return wfs_fail_memory(error);
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    WFS_TRY(wfs_parsed_manifest(content->parsed, &manifest, error));
    WFS_AUTO(wfs_text) json = {0};
    wfs_rewrite_index(&json, manifest, names);
    if (json.failed)
        return wfs_fail_memory(error);
    wfs_layout_set_header(layout, WFS_STEAL(json.data), json.length);
    return 0;
}

static const wfs_file_ops converted_shard = {build_shard};
static const wfs_file_ops converted_index = {build_index};

bool wfs_is_partly_converted(const wfs_content *content)
{
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    return (content->ops == &converted_shard || content->ops == &converted_index) &&
           (wfs_parsed_manifest(content->parsed, &manifest, NULL) < 0 ||
            !wfs_converts_whole(manifest));
}

/* An index names its shards, so none of them can take a ~HASH. */
static bool names_are_free(const wfs_entries *entries, const wfs_fileset *fileset)
{
    for (size_t i = 0; i <= fileset->shard_count; i++) {
        converted_name name = name_of(fileset, i);
        size_t length = strlen(name.text);
        if (length > NAME_MAX || wfs_table_get(&entries->by_name, name.text, length) != WFS_ABSENT)
            return false;
    }
    return true;
}

typedef enum verdict {
    STAYS,
    CONVERTS,
    UNDECIDED, /* the checkpoint has not answered */
} verdict;

/* A loader prefers the conversion, and may fill in whatever that lacks with random values. */
static bool has_only_safetensors_dtypes(const wfs_manifest *manifest)
{
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        if ((stored->in_subtree || !manifest->subtree) && !wfs_dtype_in_safetensors(stored->dtype))
            return false;
    }
    return true;
}

/* Loaders open whatever their glob finds, so a conversion exists only once it is known to be a
 * model that can be read whole. That takes parsing, which files of other formats are spared. */
static verdict judge(wfs_parsed *parsed, double *patience)
{
    const wfs_fileset *fileset = parsed->fileset;
    if (wfs_is_training_state(fileset->name) || fileset->prefix_length || fileset->is_derived)
        return STAYS;
    if (wfs_fileset_is_pending(fileset) || (!parsed->reader && parsed->is_in_background))
        return UNDECIDED;
    if (fileset->problem ||
        (parsed->reader != &wfs_torch_reader && parsed->reader != &wfs_distributed_reader))
        return STAYS;
    if (!wfs_parsed_try_parse(parsed, patience))
        return UNDECIDED;
    WFS_AUTOPTR(wfs_manifest) manifest = wfs_parsed_peek(parsed);
    if (!manifest || !wfs_is_convertible(manifest))
        return STAYS;
    return has_only_safetensors_dtypes(manifest) ? CONVERTS : STAYS;
}

static int add_files(wfs_entries *entries, wfs_parsed *parsed, wfs_error *error)
{
    const wfs_fileset *fileset = parsed->fileset;
    if (fileset->shard_count == 1 && !wfs_fileset_index(fileset))
        return wfs_entries_add(entries, stem_of(fileset).text, SUFFIX,
                               (wfs_content){&converted_shard, parsed}, error);
    if (!names_are_free(entries, fileset)) {
        wfs_log("warning: %s/%s: it is not converted to safetensors, since the names are taken or "
                "too long",
                fileset->directory, fileset->name);
        return 0;
    }
    for (uint32_t i = 0; i <= fileset->shard_count; i++) {
        wfs_content content = {i < fileset->shard_count ? &converted_shard : &converted_index,
                               parsed, i};
        WFS_TRY(wfs_entries_add(entries, name_of(fileset, i).text, "", content, error));
    }
    return 0;
}

static int add_converted(wfs_entries *entries, wfs_parsed *parsed, double *patience,
                         wfs_error *error)
{
    size_t first = entries->count;
    verdict found = judge(parsed, patience);
    if (found != STAYS)
        WFS_TRY(add_files(entries, parsed, error));
    if (found == UNDECIDED)
        wfs_entries_defer(entries, first);
    return 0;
}

/* Whether loaders take the safetensors checkpoint for the directory's model. Those that go by a
 * config.json take every *.safetensors as a part of it, whatever its name. */
static bool is_the_model(const wfs_catalog *catalog, const wfs_fileset *fileset)
{
    const char *name = fileset->name;
    int flags = FNM_CASEFOLD | FNM_EXTMATCH;
    if (fnmatch("@(model|pytorch_model|diffusion_pytorch_model|consolidated).*", name, flags) == 0)
        return true;
    if (fnmatch("?(*[-_.])@(vae|lora|adapter)[-_.]*", name, flags) == 0)
        return false;
    return wfs_listing_find(&catalog->listing, "config.json") != NULL;
}

/* The safetensors checkpoints that a directory has already. */
typedef struct rivals {
    bool has_model;
    wfs_table stems; /* borrows the filesets' names */
} rivals;

static void rivals_clear(rivals *r)
{
    wfs_table_clear(&r->stems);
}

static bool note_rival(rivals *r, const wfs_catalog *catalog, const wfs_fileset *fileset)
{
    r->has_model |= is_the_model(catalog, fileset);
    return wfs_table_set(&r->stems, fileset->name, wfs_stem_length(fileset->name), 0);
}

/* Names come first, since they often spare the look at any content. */
static bool find_rivals(const wfs_dir_scan *scan, bool secondary, double *patience, rivals *r)
{
    for (size_t i = 0; i < scan->catalog->count; i++) {
        const wfs_fileset *fileset = scan->catalog->filesets[i];
        if (wfs_is_named_safetensors(fileset->name) && !note_rival(r, scan->catalog, fileset))
            return false;
    }
    for (size_t i = 0; i < scan->catalog->count && !r->has_model; i++) {
        wfs_parsed *parsed = scan->parsed[i];
        if (parsed->fileset->is_secondary == secondary && wfs_parsed_try_sniff(parsed, patience) &&
            parsed->reader == &wfs_safetensors_reader &&
            !note_rival(r, scan->catalog, parsed->fileset))
            return false;
    }
    return true;
}

static bool has_counterpart(const rivals *r, const wfs_fileset *fileset)
{
    return wfs_table_get(&r->stems, fileset->name, wfs_stem_length(fileset->name)) != WFS_ABSENT;
}

int wfs_list_converted(const wfs_dir_scan *scan, wfs_entries *entries, wfs_error *error)
{
    double patience = WFS_PATIENCE;
    /* Loaders glob for what they load, so a secondary checkpoint is never added to a primary one.
     */
    bool secondary = !wfs_catalog_has_primary(scan->catalog);
    WFS_AUTO(rivals) r = {0};
    if (!find_rivals(scan, secondary, &patience, &r))
        return wfs_fail_memory(error);
    if (r.has_model)
        return 0;
    ptrdiff_t standard = wfs_catalog_find(scan->catalog, STANDARD_PICKLE);
    if (standard >= 0 && scan->parsed[standard]->fileset->is_secondary == secondary)
        return add_converted(entries, scan->parsed[standard], &patience, error);
    for (size_t i = 0; i < scan->catalog->count; i++) {
        const wfs_fileset *fileset = scan->catalog->filesets[i];
        if (fileset->is_secondary == secondary && !has_counterpart(&r, fileset))
            WFS_TRY(add_converted(entries, scan->parsed[i], &patience, error));
    }
    return 0;
}

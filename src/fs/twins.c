#include "fs/twins.h"

#include <stdio.h>
#include <string.h>

#include "core/size.h"
#include "format/file_name.h"
#include "format/rewrite.h"

/* What transformers calls a model in each format. */
#define STANDARD_PICKLE "pytorch_model.bin"
#define STANDARD_STEM "model"

#define SUFFIX ".safetensors"
#define INDEX_SUFFIX ".safetensors.index.json"

/* Longer than a file's name may be, so that one which is too long shows. */
typedef struct twin_name {
    char text[NAME_MAX + 64];
} twin_name;

static twin_name stem_of(const wfs_candidate *candidate)
{
    twin_name stem;
    const char *name = strcmp(candidate->name, STANDARD_PICKLE) ? candidate->name : STANDARD_STEM;
    const char *extension = wfs_checkpoint_extension(name);
    snprintf(stem.text, sizeof(stem.text), "%.*s", extension ? (int)(extension - name) : NAME_MAX,
             name);
    return stem;
}

/* The name of a shard, or of the index for the number after the last. */
static twin_name name_of(const wfs_candidate *candidate, size_t shard)
{
    twin_name name = stem_of(candidate);
    size_t length = strlen(name.text);
    if (shard < candidate->shard_count)
        snprintf(name.text + length, sizeof(name.text) - length, "-%05zu-of-%05zu" SUFFIX,
                 shard + 1, candidate->shard_count);
    else
        snprintf(name.text + length, sizeof(name.text) - length, INDEX_SUFFIX);
    return name;
}

static int build_shard(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTOPTR(wfs_model) model = NULL;
    WFS_TRY(wfs_slot_model(content->slot, &model, error));
    return wfs_rewrite_layout(model, content->item, layout, error);
}

static int build_index(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    const wfs_candidate *candidate = content->slot->candidate;
    WFS_AUTO(wfs_pool) pool = {0};
    const char **names = wfs_pool_new(&pool, candidate->shard_count * sizeof(*names));
    for (size_t i = 0; i < candidate->shard_count; i++)
        if (!names || !(names[i] = wfs_pool_string(&pool, name_of(candidate, i).text)))
            return wfs_fail_memory(error);
    WFS_AUTOPTR(wfs_model) model = NULL;
    WFS_TRY(wfs_slot_model(content->slot, &model, error));
    WFS_AUTO(wfs_text) json = {0};
    wfs_rewrite_index(&json, model, names);
    size_t length = json.length;
    char *text = wfs_text_take(&json);
    if (!text)
        return wfs_fail_memory(error);
    wfs_layout_set_header(layout, text, length);
    return 0;
}

static const wfs_maker twin_shard = {build_shard};
static const wfs_maker twin_index = {build_index};

bool wfs_is_partial_twin(const wfs_content *content)
{
    WFS_AUTOPTR(wfs_model) model = NULL;
    return (content->maker == &twin_shard || content->maker == &twin_index) &&
           (wfs_slot_model(content->slot, &model, NULL) < 0 || !wfs_twin_is_whole(model));
}

/* An index names its shards, so none of them can take a ~HASH. */
static bool names_are_free(const wfs_entries *entries, const wfs_candidate *candidate)
{
    for (size_t i = 0; i <= candidate->shard_count; i++) {
        twin_name name = name_of(candidate, i);
        size_t length = strlen(name.text);
        if (length > NAME_MAX || wfs_table_get(&entries->by_name, name.text, length) != WFS_ABSENT)
            return false;
    }
    return true;
}

typedef enum verdict {
    NO_TWIN,
    TWIN,
    UNDECIDED, /* the checkpoint has not answered */
} verdict;

/* Loaders open whatever their glob finds, so a twin exists only once it is known to be a model that
 * can be read whole. That takes parsing, which files of other formats are spared. */
static verdict judge(wfs_slot *slot, double *patience)
{
    const wfs_candidate *candidate = slot->candidate;
    if (wfs_is_training_state(candidate->name))
        return NO_TWIN;
    if (wfs_candidate_is_pending(candidate) || (!slot->reader && slot->is_on_errand))
        return UNDECIDED;
    if (candidate->problem || slot->reader != &wfs_torch_reader)
        return NO_TWIN;
    if (!wfs_slot_try_parse(slot, patience))
        return UNDECIDED;
    WFS_AUTOPTR(wfs_model) model = wfs_slot_parsed(slot);
    return model && wfs_has_twin(model) ? TWIN : NO_TWIN;
}

static int add_files(wfs_entries *entries, wfs_slot *slot, wfs_error *error)
{
    const wfs_candidate *candidate = slot->candidate;
    if (candidate->file_count == 1)
        return wfs_entries_add(entries, stem_of(candidate).text, SUFFIX,
                               (wfs_content){&twin_shard, slot}, error);
    if (!names_are_free(entries, candidate)) {
        wfs_log("warning: %s/%s: it has no safetensors twin, whose names are taken or too long",
                candidate->directory, candidate->name);
        return 0;
    }
    for (uint32_t i = 0; i <= candidate->shard_count; i++) {
        wfs_content content = {i < candidate->shard_count ? &twin_shard : &twin_index, slot, i};
        WFS_TRY(wfs_entries_add(entries, name_of(candidate, i).text, "", content, error));
    }
    return 0;
}

static int add_twin(wfs_entries *entries, wfs_slot *slot, double *patience, wfs_error *error)
{
    size_t first = entries->count;
    verdict found = judge(slot, patience);
    if (found != NO_TWIN)
        WFS_TRY(add_files(entries, slot, error));
    if (found == UNDECIDED)
        wfs_entries_defer(entries, first);
    return 0;
}

int wfs_list_twins(const wfs_shelf *shelf, wfs_entries *entries, wfs_error *error)
{
    double patience = WFS_PATIENCE;
    for (size_t i = 0; i < shelf->catalog->count; i++)
        if (wfs_slot_try_sniff(shelf->slots[i], &patience) &&
            shelf->slots[i]->reader == &wfs_safetensors_reader)
            return 0;
    ptrdiff_t standard = wfs_catalog_find(shelf->catalog, STANDARD_PICKLE);
    if (standard >= 0)
        return add_twin(entries, shelf->slots[standard], &patience, error);
    for (size_t i = 0; i < shelf->catalog->count; i++)
        WFS_TRY(add_twin(entries, shelf->slots[i], &patience, error));
    return 0;
}

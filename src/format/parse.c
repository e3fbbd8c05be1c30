#include "format/parse.h"

#include <string.h>

#include "base/size.h"
#include "format/files/index.h"
#include "format/files/missing.h"
#include "format/names.h"
#include "format/safetensors/pieces.h"
#include "format/shards.h"
#include "format/unfinished.h"

/* One alone is told when it is opened, with a link's target. */
static int check_present(const wfs_fileset *fileset, wfs_error *error)
{
    WFS_AUTO(wfs_index) missing = {0};
    WFS_AUTOFREE char *path = wfs_format("%s/%s", fileset->directory, fileset->name);
    if (!path)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < fileset->source_count; i++)
        if (fileset->files[i].error == ENOENT)
            WFS_TRY(wfs_index_add_own(&missing, wfs_slice_of(fileset->files[i].name), path, error));
    if (missing.shard_count < 2)
        return 0;
    wfs_error all;
    wfs_missing_report(&missing, path, &all);
    for (size_t i = 0; i < fileset->source_count; i++) {
        wfs_error first;
        if (fileset->files[i].error == ENOENT && fileset->files[i].is_link &&
            !wfs_dirent_source(fileset->directory, &fileset->files[i], &first))
            return wfs_fail(error, EIO, "%s; %s", all.message, first.message);
    }
    return wfs_fail_with(error, &all);
}

static int read_shards(wfs_builder *builder, const wfs_fileset *fileset, wfs_error *error)
{
    wfs_manifest *manifest = builder->manifest;
    WFS_TRY(check_present(fileset, error));
    builder->fileset = fileset;
    builder->shard_count = manifest->shard_count = fileset->shard_count;
    for (size_t i = 0; i < fileset->source_count; i++) {
        const char *name = fileset->files[i].name + fileset->prefix_length;
        if (i >= fileset->shard_count &&
            !wfs_table_set(&builder->companions, name, strlen(name), (uint32_t)i))
            return wfs_fail_memory(error);
        wfs_source *source = wfs_dirent_source(fileset->directory, &fileset->files[i], error);
        if (!source)
            return wfs_fail_with(error, error);
        if (!WFS_APPEND(manifest->sources, manifest->source_count, source)) {
            wfs_source_unref(source);
            return wfs_fail_memory(error);
        }
        /* Shards are checked as they are read, as are the files that an edit adds. */
        if (i >= fileset->shard_count && !fileset->is_derived)
            WFS_TRY(wfs_source_check_finished(source, error));
    }
    if (fileset->has_pieces)
        return wfs_pieces_join(builder, error);
    WFS_TRY(wfs_shards_read(builder, error));
    return wfs_pieces_mark(builder, error);
}

typedef struct naming {
    wfs_manifest *manifest;
    const wfs_fileset *fileset;
    wfs_index index;
    wfs_table indexed; /* tensor name to shard of the index, built at the first clash */
    size_t dropped;
    uint32_t expected; /* the tensor that the index names next, if it keeps their order */
} naming;

static void naming_clear(naming *n)
{
    wfs_index_clear(&n->index);
    wfs_table_clear(&n->indexed);
}

static const char *path_of(const wfs_manifest *manifest, const wfs_manifest_tensor *stored)
{
    return wfs_source_path(manifest->sources[stored->source]);
}

static bool lies_in(const wfs_fileset *fileset, const wfs_manifest_tensor *stored,
                    const char *shard)
{
    return strcmp(fileset->files[stored->source].name, shard) == 0;
}

static int note_place(void *context, wfs_slice tensor, const char *shard, wfs_error *error)
{
    naming *n = context;
    const char *name = wfs_pool_copy(&n->index.pool, tensor.bytes, tensor.length);
    uint32_t number = wfs_table_get(&n->index.by_shard, shard, strlen(shard));
    return name && wfs_table_set(&n->indexed, name, tensor.length, number) ? 0
                                                                           : wfs_fail_memory(error);
}

/* Ollama's manifest only names its blobs. */
static bool places_tensors(const wfs_fileset *fileset)
{
    return wfs_fileset_index(fileset) && !fileset->is_secondary;
}

static int indexed_shard(naming *n, const wfs_tensor *tensor, uint32_t *shard, wfs_error *error)
{
    if (places_tensors(n->fileset) && !n->indexed.count)
        WFS_TRY(wfs_index_read(&n->index, n->manifest->index, note_place, n, error));
    *shard = wfs_table_get(&n->indexed, tensor->name, tensor->name_length);
    return 0;
}

static int claim_name(wfs_manifest *manifest, uint32_t index, wfs_error *error)
{
    const wfs_tensor *tensor = &manifest->tensors[index].info;
    return wfs_table_set(&manifest->by_name, tensor->name, tensor->name_length, index)
               ? 0
               : wfs_fail_memory(error);
}

static int rename_tensor(wfs_manifest *manifest, uint32_t index, wfs_error *error)
{
    wfs_manifest_tensor *stored = &manifest->tensors[index];
    WFS_AUTO(wfs_text) name = {0};
    wfs_text_add(&name, stored->info.name, stored->info.name_length);
    wfs_name_fit(&name, WFS_MAX_NAME, &manifest->by_name);
    char *copy = name.failed ? NULL : wfs_pool_copy(&manifest->pool, name.data, name.length);
    if (!copy)
        return wfs_fail_memory(error);
    wfs_manifest_warn(manifest, "%s: two tensors are called %s; one is served as %s",
                      path_of(manifest, stored), stored->info.name, copy);
    stored->info.name = copy;
    stored->info.name_length = name.length;
    return claim_name(manifest, index, error);
}

/* Keeps the tensor that the index points to. If that is neither, a later shard may yet hold it, and
 * check_place looks at whichever is left. */
static int settle_across_shards(naming *n, uint32_t earlier, uint32_t later, wfs_error *error)
{
    wfs_manifest *manifest = n->manifest;
    wfs_manifest_tensor *first = &manifest->tensors[earlier];
    wfs_manifest_tensor *second = &manifest->tensors[later];
    uint32_t shard;
    WFS_TRY(indexed_shard(n, &first->info, &shard, error));
    if (shard >= n->index.shard_count)
        return wfs_fail(error, EIO,
                        "%s: tensor %s is also in %s, and no index says which one is meant",
                        path_of(manifest, second), first->info.name, path_of(manifest, first));
    bool keep_first = lies_in(n->fileset, first, n->index.shards[shard]);
    wfs_manifest_tensor *loser = keep_first ? second : first;
    WFS_TRY(wfs_manifest_omit(manifest, error,
                              "%s: tensor %s is left out, because the index places it in %s",
                              path_of(manifest, loser), loser->info.name, n->index.shards[shard]));
    loser->info.dtype = NULL;
    n->dropped++;
    return keep_first ? 0 : claim_name(manifest, later, error);
}

static int name_tensor(naming *n, uint32_t index, wfs_error *error)
{
    wfs_manifest *manifest = n->manifest;
    const wfs_manifest_tensor *stored = &manifest->tensors[index];
    uint32_t other =
        wfs_table_add(&manifest->by_name, stored->info.name, stored->info.name_length, index);
    if (other == index)
        return 0;
    if (manifest->shard_count > 1 && manifest->tensors[other].source != stored->source)
        return settle_across_shards(n, other, index, error);
    if (stored->naming != WFS_NAME_GIVEN)
        return rename_tensor(manifest, index, error);
    return wfs_fail(error, EIO, "%s: the name %s appears twice", path_of(manifest, stored),
                    stored->info.name);
}

static uint32_t find_indexed(const naming *n, wfs_slice name)
{
    const wfs_manifest *manifest = n->manifest;
    const wfs_tensor *next =
        n->expected < manifest->tensor_count ? &manifest->tensors[n->expected].info : NULL;
    if (next && next->dtype && next->name_length == name.length &&
        memcmp(next->name, name.bytes, name.length) == 0)
        return n->expected;
    return wfs_table_get(&manifest->by_name, name.bytes, name.length);
}

static int check_place(void *context, wfs_slice tensor, const char *shard, wfs_error *error)
{
    naming *n = context;
    wfs_manifest *manifest = n->manifest;
    const char *path = wfs_source_path(manifest->index);
    uint32_t found = find_indexed(n, tensor);
    if (found == WFS_ABSENT)
        return wfs_fail(error, EIO, "%s: it places tensor %.*s in %s, but no shard has it", path,
                        WFS_SLICE_ARGS(tensor), shard);
    const wfs_manifest_tensor *stored = &manifest->tensors[found];
    n->expected = found + 1;
    if (lies_in(n->fileset, stored, shard))
        return 0;
    if (n->dropped)
        return wfs_fail(error, EIO,
                        "%s: tensor %s is not in %s, so the index cannot be trusted to choose "
                        "between tensors that are in two shards",
                        path, stored->info.name, shard);
    wfs_manifest_warn(manifest, "%s: it places tensor %s in %s, but it is in %s", path,
                      stored->info.name, shard, path_of(manifest, stored));
    return 0;
}

static int remove_dropped(wfs_manifest *manifest, wfs_error *error)
{
    size_t count = manifest->tensor_count;
    manifest->tensor_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (!manifest->tensors[i].info.dtype)
            continue;
        manifest->tensors[manifest->tensor_count] = manifest->tensors[i];
        WFS_TRY(claim_name(manifest, (uint32_t)manifest->tensor_count++, error));
    }
    return 0;
}

static int settle_names(wfs_manifest *manifest, const wfs_fileset *fileset, wfs_error *error)
{
    WFS_AUTO(naming) n = {.manifest = manifest, .fileset = fileset};
    if (wfs_fileset_index(fileset)) {
        manifest->index = wfs_dirent_source(fileset->directory, wfs_fileset_index(fileset), error);
        if (!manifest->index)
            return wfs_fail_with(error, error);
    }
    if (!wfs_table_reserve(&manifest->by_name, manifest->tensor_count))
        return wfs_fail_memory(error);
    for (wfs_naming kind = WFS_NAME_GIVEN; kind <= WFS_NAME_INNER; kind++)
        for (uint32_t i = 0; i < manifest->tensor_count; i++)
            if (manifest->tensors[i].naming == kind)
                WFS_TRY(name_tensor(&n, i, error));
    if (places_tensors(fileset))
        WFS_TRY(wfs_index_read(&n.index, manifest->index, check_place, &n, error));
    return n.dropped ? remove_dropped(manifest, error) : 0;
}

static wfs_manifest *parse(const wfs_fileset *fileset, bool verifies, wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    if (fileset->problem)
        return wfs_fail_null(error, EIO, "%s", fileset->problem);
    WFS_AUTO(wfs_builder) builder = {.manifest = wfs_manifest_new(fileset->version),
                                     .verifies = verifies};
    if (!builder.manifest)
        return wfs_fail_memory_null(error);
    if (fileset->warning)
        wfs_manifest_warn(builder.manifest, "%s", fileset->warning);
    if (read_shards(&builder, fileset, error) < 0 ||
        settle_names(builder.manifest, fileset, error) < 0 ||
        wfs_manifest_finish(builder.manifest, wfs_source_path(builder.source), error) < 0)
        return NULL;
    return WFS_STEAL(builder.manifest);
}

wfs_manifest *wfs_fileset_parse(const wfs_fileset *fileset, wfs_error *error)
{
    return parse(fileset, false, error);
}

int wfs_fileset_verify(const wfs_fileset *fileset, wfs_error *error)
{
    for (size_t i = 0; i < fileset->member_count; i++)
        WFS_TRY(wfs_fileset_verify(fileset->members[i], error));
    if (fileset->is_derived)
        return 0;
    WFS_AUTOPTR(wfs_manifest) manifest = parse(fileset, true, error);
    return manifest ? 0 : wfs_fail_with(error, error);
}

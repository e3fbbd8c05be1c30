/* Turns a candidate into a model: reads each shard, then settles which tensor has each name. */
#include <string.h>

#include "core/size.h"
#include "format/candidate.h"
#include "format/index.h"
#include "format/names.h"
#include "format/shards.h"

static int read_shards(wfs_builder *builder, const wfs_candidate *candidate, wfs_error *error)
{
    wfs_model *model = builder->model;
    for (size_t i = 0; i < candidate->shard_count; i++) {
        wfs_error cause;
        wfs_source *source = wfs_dirent_source(candidate->directory, &candidate->files[i], &cause);
        if (!source)
            return wfs_fail_with(error, &cause);
        if (!WFS_APPEND(model->sources, model->source_count, source)) {
            wfs_source_unref(source);
            return wfs_fail_memory(error);
        }
    }
    return wfs_shards_read(builder, error);
}

typedef struct naming {
    wfs_model *model;
    const wfs_candidate *candidate;
    wfs_index index;
    wfs_table indexed; /* tensor name to shard of the index, built at the first clash */
    size_t dropped;
} naming;

static void naming_clear(naming *n)
{
    wfs_index_clear(&n->index);
    wfs_table_clear(&n->indexed);
}

static const char *path_of(const wfs_model *model, const wfs_item *item)
{
    return wfs_source_path(model->sources[item->source]);
}

static bool lies_in(const naming *n, const wfs_item *item, uint32_t shard)
{
    return shard < n->index.shard_count &&
           strcmp(n->candidate->files[item->source].name, n->index.shards[shard]) == 0;
}

static int indexed_shard(naming *n, const wfs_tensor *tensor, uint32_t *shard, wfs_error *error)
{
    for (size_t i = n->indexed.count ? n->index.entry_count : 0; i < n->index.entry_count; i++) {
        const wfs_index_entry *entry = &n->index.entries[i];
        if (!wfs_table_set(&n->indexed, entry->tensor.bytes, entry->tensor.length, entry->shard))
            return wfs_fail_memory(error);
    }
    *shard = wfs_table_get(&n->indexed, tensor->name, tensor->name_length);
    return 0;
}

static int claim_name(wfs_model *model, uint32_t index, wfs_error *error)
{
    const wfs_tensor *tensor = &model->items[index].tensor;
    return wfs_table_set(&model->by_name, tensor->name, tensor->name_length, index)
               ? 0
               : wfs_fail_memory(error);
}

static int rename_item(wfs_model *model, uint32_t index, wfs_error *error)
{
    wfs_item *item = &model->items[index];
    WFS_AUTO(wfs_text) name = {0};
    wfs_text_add(&name, item->tensor.name, item->tensor.name_length);
    wfs_name_fit(&name, WFS_MAX_NAME, &model->by_name);
    char *copy = name.failed ? NULL : wfs_pool_copy(&model->pool, name.data, name.length);
    if (!copy)
        return wfs_fail_memory(error);
    wfs_model_warn(model, "%s: two tensors are called %s; one is served as %s",
                   path_of(model, item), item->tensor.name, copy);
    item->tensor.name = copy;
    item->tensor.name_length = name.length;
    return claim_name(model, index, error);
}

/* Keeps the tensor that the index points to. If that is neither, a later shard may yet hold it, and
 * check_index looks at whichever is left. */
static int settle_across_shards(naming *n, uint32_t earlier, uint32_t later, wfs_error *error)
{
    wfs_model *model = n->model;
    wfs_item *first = &model->items[earlier];
    wfs_item *second = &model->items[later];
    uint32_t shard;
    WFS_TRY(indexed_shard(n, &first->tensor, &shard, error));
    if (shard >= n->index.shard_count)
        return wfs_fail(error, EIO,
                        "%s: tensor %s is also in %s, and no index says which one is meant",
                        path_of(model, second), first->tensor.name, path_of(model, first));
    bool keep_first = lies_in(n, first, shard);
    wfs_item *loser = keep_first ? second : first;
    WFS_TRY(wfs_model_omit(model, error,
                           "%s: tensor %s is left out, because the index places it in %s",
                           path_of(model, loser), loser->tensor.name, n->index.shards[shard]));
    loser->tensor.dtype = NULL;
    n->dropped++;
    return keep_first ? 0 : claim_name(model, later, error);
}

static int name_item(naming *n, uint32_t index, wfs_error *error)
{
    wfs_model *model = n->model;
    const wfs_item *item = &model->items[index];
    uint32_t other = wfs_table_get(&model->by_name, item->tensor.name, item->tensor.name_length);
    if (other == WFS_ABSENT)
        return claim_name(model, index, error);
    if (model->items[other].source != item->source)
        return settle_across_shards(n, other, index, error);
    if (item->made_up_name)
        return rename_item(model, index, error);
    return wfs_fail(error, EIO, "%s: the name %s appears twice", path_of(model, item),
                    item->tensor.name);
}

static int check_index(naming *n, wfs_error *error)
{
    wfs_model *model = n->model;
    for (size_t i = 0; i < n->index.entry_count; i++) {
        const wfs_index_entry *entry = &n->index.entries[i];
        const char *path = wfs_source_path(model->index);
        const char *shard = n->index.shards[entry->shard];
        uint32_t found = wfs_table_get(&model->by_name, entry->tensor.bytes, entry->tensor.length);
        if (found == WFS_ABSENT)
            return wfs_fail(error, EIO, "%s: it places tensor %s in %s, but no shard has it", path,
                            entry->tensor.bytes, shard);
        if (lies_in(n, &model->items[found], entry->shard))
            continue;
        if (n->dropped)
            return wfs_fail(error, EIO,
                            "%s: tensor %s is not in %s, so the index cannot be trusted to choose "
                            "between tensors that are in two shards",
                            path, entry->tensor.bytes, shard);
        wfs_model_warn(model, "%s: it places tensor %s in %s, but it is in %s", path,
                       entry->tensor.bytes, shard, path_of(model, &model->items[found]));
    }
    return 0;
}

static int remove_dropped(wfs_model *model, wfs_error *error)
{
    size_t count = model->item_count;
    model->item_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (!model->items[i].tensor.dtype)
            continue;
        model->items[model->item_count] = model->items[i];
        WFS_TRY(claim_name(model, (uint32_t)model->item_count++, error));
    }
    return 0;
}

static int settle_names(wfs_model *model, const wfs_candidate *candidate, wfs_error *error)
{
    WFS_AUTO(naming) n = {.model = model, .candidate = candidate};
    if (candidate->file_count > candidate->shard_count) {
        wfs_error cause;
        model->index = wfs_dirent_source(candidate->directory,
                                         &candidate->files[candidate->shard_count], &cause);
        if (!model->index)
            return wfs_fail_with(error, &cause);
        WFS_TRY(wfs_index_read(&n.index, model->index, true, error));
    }
    for (int made_up = 0; made_up < 2; made_up++)
        for (uint32_t i = 0; i < model->item_count; i++)
            if (model->items[i].made_up_name == made_up)
                WFS_TRY(name_item(&n, i, error));
    WFS_TRY(check_index(&n, error));
    return n.dropped ? remove_dropped(model, error) : 0;
}

wfs_model *wfs_candidate_parse(const wfs_candidate *candidate, wfs_error *error)
{
    if (candidate->problem)
        return wfs_fail_null(error, EIO, "%s", candidate->problem);
    WFS_AUTO(wfs_builder) builder = {.model = wfs_model_new(candidate->version)};
    if (!builder.model)
        return wfs_fail_memory_null(error);
    if (candidate->warning)
        wfs_model_warn(builder.model, "%s", candidate->warning);
    if (read_shards(&builder, candidate, error) < 0 ||
        settle_names(builder.model, candidate, error) < 0 ||
        wfs_model_finish(builder.model, wfs_source_path(builder.source), error) < 0)
        return NULL;
    return WFS_STEAL(builder.model);
}

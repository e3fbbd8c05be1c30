/* Pickles without an archive: a plain one, and torch's legacy format, which is five of them and
 * then each storage behind its count of elements. */
#include "format/pytorch/containers.h"

#define COUNT_FIELD 8

static int omit_trailing(wfs_builder *builder, uint64_t count, wfs_error *error)
{
    if (!count)
        return 0;
    return wfs_builder_omit(builder, error,
                            "%ju trailing bytes belong to no tensor; they are left out, and "
                            "may be a second checkpoint",
                            (uintmax_t)count);
}

int wfs_torch_read_pickle(const wfs_torch *like, const wfs_region *region, size_t *found,
                          wfs_error *error)
{
    WFS_AUTO(wfs_pickle) pickle = {0};
    WFS_AUTO(wfs_pickle_input) input = wfs_pickle_input_of(like->builder, region);
    WFS_TRY(wfs_pickle_load(&pickle, &input, error));
    wfs_torch torch = *like;
    torch.pickle = &pickle;
    torch.home = region->extent;
    WFS_TRY(wfs_torch_walk(&torch, found, error));
    return omit_trailing(torch.builder, torch.container ? 0 : input.end - input.at, error);
}

typedef struct legacy_storage {
    wfs_extent extent; /* at offset 0 until its place is known */
    uint64_t count;
    uint32_t unit;
} legacy_storage;

typedef struct legacy {
    wfs_builder *builder;
    wfs_extent file;
    uint64_t data_start; /* in the source, as the storages' offsets are */
    wfs_pickle object;
    wfs_pickle keys; /* of the storages, in the order of their data */
    legacy_storage *storages;
    size_t storage_count;
    wfs_table by_key;
} legacy;

static void legacy_clear(legacy *l)
{
    wfs_pickle_clear(&l->object);
    wfs_pickle_clear(&l->keys);
    free(l->storages);
    wfs_table_clear(&l->by_key);
}

/* The magic, a version and facts about the writer, none of which changes how the rest is read; then
 * the object and the keys. */
static int load_pickles(legacy *l, wfs_error *error)
{
    wfs_pickle *const order[] = {&l->object, &l->object, &l->object, &l->object, &l->keys};
    wfs_region file = wfs_region_of(l->file);
    WFS_AUTO(wfs_pickle_input) input = wfs_pickle_input_of(l->builder, &file);
    for (size_t i = 0; i < WFS_COUNT(order); i++)
        WFS_TRY(wfs_pickle_load(order[i], &input, error));
    l->data_start = l->file.file_offset + input.at;
    return 0;
}

/* Only the persistent ids say how large each storage's elements are. */
static int collect_storages(legacy *l, wfs_error *error)
{
    for (size_t i = 0; i < l->object.node_count; i++) {
        wfs_storage_id id;
        if (l->object.nodes[i].kind != WFS_PY_PERSISTENT ||
            !wfs_storage_id_of(&l->object, WFS_PY_NODE(i), &id) || id.key.length > UINT8_MAX ||
            wfs_table_get(&l->by_key, id.key.bytes, id.key.length) != WFS_ABSENT)
            continue;
        if (!id.type.unit)
            return wfs_builder_fail(l->builder, error, "storages of class %.*s are unsupported",
                                    WFS_SLICE_ARGS(id.type.name));
        if (l->storage_count == WFS_MAX_TENSORS)
            return wfs_builder_fail(l->builder, error, "more storages than the limit of %d",
                                    WFS_MAX_TENSORS);
        legacy_storage storage = {.count = id.whole_count, .unit = id.type.unit};
        if (!wfs_table_set(&l->by_key, id.key.bytes, id.key.length, (uint32_t)l->storage_count) ||
            !WFS_APPEND(l->storages, l->storage_count, storage))
            return wfs_fail_memory(error);
    }
    return 0;
}

static legacy_storage *find_legacy(const legacy *l, wfs_slice key)
{
    uint32_t index =
        key.length > UINT8_MAX ? WFS_ABSENT : wfs_table_get(&l->by_key, key.bytes, key.length);
    return index == WFS_ABSENT ? NULL : &l->storages[index];
}

static const wfs_extent *find_legacy_storage(void *container, wfs_slice key)
{
    const legacy_storage *storage = find_legacy(container, key);
    return storage && storage->extent.file_offset ? &storage->extent : NULL;
}

static int place_storages(legacy *l, wfs_error *error)
{
    uint64_t at = l->data_start;
    for (wfs_py_items i = wfs_py_iterate(&l->keys, l->keys.root); wfs_py_next(&i);) {
        wfs_slice key = wfs_py_string(&l->keys, i.value);
        legacy_storage *storage = find_legacy(l, key);
        if (!storage || storage->extent.file_offset)
            return wfs_builder_fail(l->builder, error,
                                    "storage %.*s is listed twice, or belongs to no tensor",
                                    WFS_SLICE_ARGS(key));
        storage->extent.file_offset = at + COUNT_FIELD;
        if (__builtin_mul_overflow(storage->count, storage->unit, &storage->extent.size) ||
            !wfs_within(at + COUNT_FIELD, storage->extent.size, INT64_MAX))
            return wfs_builder_fail(l->builder, error, "the size of storage %.*s overflows",
                                    WFS_SLICE_ARGS(key));
        at += COUNT_FIELD + storage->extent.size;
    }
    uint64_t end = l->file.file_offset + l->file.size;
    WFS_TRY(omit_trailing(l->builder, wfs_sub_sat(end, at), error));
    return at > end ? wfs_builder_truncated(l->builder, at, error) : 0;
}

/* They are announced first, so that a remote source fetches them together. */
static int check_counts(const legacy *l, wfs_error *error)
{
    for (const legacy_storage *s = l->storages; s && s < l->storages + l->storage_count; s++)
        if (s->extent.file_offset)
            wfs_source_announce(l->builder->source, s->extent.file_offset - COUNT_FIELD,
                                COUNT_FIELD);
    for (const legacy_storage *s = l->storages; s && s < l->storages + l->storage_count; s++) {
        char field[COUNT_FIELD];
        if (!s->extent.file_offset)
            continue;
        WFS_TRY(wfs_source_read(l->builder->source, s->extent.file_offset - COUNT_FIELD, field,
                                sizeof(field), error));
        uint64_t count = wfs_number_at(field, sizeof(field), false);
        if (count != s->count)
            return wfs_builder_fail(
                l->builder, error, "the storage at byte %ju has %ju elements, but should have %ju",
                (uintmax_t)s->extent.file_offset, (uintmax_t)count, (uintmax_t)s->count);
    }
    return 0;
}

int wfs_torch_read_legacy(wfs_builder *builder, wfs_extent where, wfs_error *error)
{
    WFS_AUTO(legacy) l = {builder, where};
    WFS_TRY(load_pickles(&l, error));
    WFS_TRY(collect_storages(&l, error));
    WFS_TRY(place_storages(&l, error));
    WFS_TRY(check_counts(&l, error));
    wfs_torch torch = {builder,
                       &l.object,
                       where,
                       &(wfs_walk_cost){{0}},
                       .find_storage = find_legacy_storage,
                       .container = &l};
    return wfs_torch_walk(&torch, NULL, error);
}

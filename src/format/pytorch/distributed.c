/* The checkpoints of torch.distributed.checkpoint. The pickle .metadata cuts each tensor into
 * chunks, and places each chunk, as a file of torch.save's, inside one of the .distcp files. */
#include <stdio.h>

#include "base/path.h"
#include "format/boxes.h"
#include "format/files/missing.h"
#include "format/pytorch/containers.h"

/* About 2,000 tensors on 4,096 ranks. */
#define MAX_CHUNKS 8000000
/* At either end of a chunk, this much holds all that is read of it but its data. */
#define CHUNK_END (32 * WFS_KIB)
/* For a server that has a file of any name. */
#define MAX_GUESSES 8192

/* Where a chunk, or a value that is no tensor, is stored. */
typedef struct item {
    uint32_t source;
    bool is_read;
    uint64_t offset;
    uint64_t length;
} item;

typedef struct checkpoint {
    wfs_builder *builder;
    const wfs_archive *tar; /* that has its files in `folder`; or NULL */
    const char *folder;
    wfs_pickle pickle;
    item *items;
    size_t item_count;
    wfs_table by_key; /* a name, a NUL, and a chunk's offsets */
    wfs_text key;
    wfs_pool pool;
    wfs_walk_cost cost;
    size_t chunks;
    wfs_source *held; /* the file of the latest item */
} checkpoint;

static void checkpoint_clear(checkpoint *c)
{
    if (c->held)
        wfs_source_release(c->held);
    wfs_pickle_clear(&c->pickle);
    free(c->items);
    wfs_table_clear(&c->by_key);
    wfs_text_clear(&c->key);
    wfs_pool_clear(&c->pool);
}

static bool recognises(const wfs_head *head)
{
    static const char module[] = "torch.distributed.checkpoint.metadata";
    /* It is the first thing that the pickle names. Other pickles may hold its classes further on.
     */
    return wfs_head_starts(head, "\x80", 1) &&
           memmem(head->bytes, wfs_min(head->length, sizeof(module) + 16), module, strlen(module));
}

/* Where nothing can be listed: torch numbers the ranks, and the files of each, from 0. */
static void guess_names(wfs_store *store, const char *directory, wfs_text *names)
{
    unsigned rank = 0;
    unsigned number = 0;
    for (unsigned guesses = 0; guesses < MAX_GUESSES; guesses++) {
        char name[NAME_MAX + 1];
        snprintf(name, sizeof(name), "__%u_%u" WFS_DISTRIBUTED_SUFFIX, rank, number);
        if (!wfs_store_look(store, directory, name, NULL, NULL).error) {
            wfs_text_add(names, name, strlen(name) + 1);
            number++;
        } else if (number) {
            rank++;
            number = 0;
        } else {
            return;
        }
    }
}

/* By their names, since reading .metadata takes long. Reading it then tells which are missing. */
static int list_companions(wfs_source *source, const wfs_scope *scope, wfs_index *index,
                           wfs_error *error)
{
    const char *path = wfs_source_path(source);
    WFS_AUTOFREE char *directory = wfs_path_parent(path);
    WFS_AUTO(wfs_text) names = {0};
    if (!directory)
        return wfs_fail_memory(error);
    int result = wfs_store_list(scope->store, directory, &names, error);
    if (scope->store && (result == -ENOTSUP || result == -EACCES))
        guess_names(scope->store, directory, &names);
    else
        WFS_TRY(result);
    for (size_t at = 0; at < names.length; at += strlen(names.data + at) + 1)
        if (wfs_has_suffix(names.data + at, WFS_DISTRIBUTED_SUFFIX) && names.data[at] != '.')
            WFS_TRY(wfs_index_add(index, wfs_slice_of(names.data + at), path, error));
    return 0;
}

static bool set_key(checkpoint *c, wfs_slice name, const uint64_t *offsets, int rank)
{
    wfs_text_reset(&c->key);
    wfs_text_add(&c->key, name.bytes, wfs_min(name.length, WFS_MAX_NAME + 1));
    wfs_text_add(&c->key, "", 1);
    wfs_text_add(&c->key, offsets,
                 wfs_min(rank < 0 ? 0 : (size_t)rank, WFS_MAX_RANK) * sizeof(*offsets));
    return !c->key.failed;
}

/* Makes the offset of IT, in the member FILE, one in the tar. */
static int place_in_tar(const checkpoint *c, wfs_slice file, item *it, wfs_error *error)
{
    const wfs_member *member = wfs_archive_find(c->tar, c->folder, file);
    if (!member || !wfs_within(it->offset, it->length, member->extent.size))
        return wfs_builder_fail(c->builder, error, "its member %s%.*s is missing or truncated",
                                c->folder, WFS_SLICE_ARGS(file));
    it->source = 0;
    it->offset += member->extent.file_offset;
    return 0;
}

static int add_item(checkpoint *c, const wfs_py_items *pair, wfs_index *missing, wfs_error *error)
{
    const wfs_pickle *p = &c->pickle;
    wfs_slice name = wfs_py_string(p, wfs_py_member(p, pair->key, "fqn"));
    wfs_slice file = wfs_py_string(p, wfs_py_member(p, pair->value, "relative_path"));
    item it = {.source = wfs_builder_companion(c->builder, file)};
    if (!wfs_py_count(p, wfs_py_member(p, pair->value, "offset"), &it.offset) ||
        !wfs_py_count(p, wfs_py_member(p, pair->value, "length"), &it.length) || !file.length)
        return wfs_builder_fail_tensor(c->builder, name, error, "its place is damaged");
    if (wfs_py_member(p, pair->value, "transform_descriptors"))
        return wfs_builder_fail_tensor(c->builder, name, error,
                                       "it is compressed by an extension, which weightfs does not "
                                       "read; save the checkpoint without that");
    if (c->tar)
        WFS_TRY(place_in_tar(c, file, &it, error));
    if (it.source == WFS_ABSENT)
        return wfs_index_add(missing, file, wfs_source_path(c->builder->source), error);
    uint64_t offsets[WFS_MAX_RANK];
    int rank = wfs_py_counts(p, wfs_py_member(p, pair->key, "offset"), offsets, WFS_MAX_RANK);
    const char *key = set_key(c, name, offsets, rank)
                          ? wfs_pool_copy(&c->pool, c->key.data, c->key.length)
                          : NULL;
    if (!key || !wfs_table_set(&c->by_key, key, c->key.length, (uint32_t)c->item_count) ||
        !WFS_APPEND(c->items, c->item_count, it))
        return wfs_fail_memory(error);
    /* A pickle may repeat one long name millions of times. */
    if ((c->cost.name_bytes[0] += name.length) > WFS_GIB)
        return wfs_builder_fail(c->builder, error, "the chunks' names are over the limit of %s",
                                WFS_SIZE(WFS_GIB));
    return 0;
}

static int read_items(checkpoint *c, wfs_error *error)
{
    const wfs_pickle *p = &c->pickle;
    WFS_AUTO(wfs_index) missing = {0};
    for (wfs_py_items i = wfs_py_iterate(p, wfs_py_member(p, p->root, "storage_data"));
         wfs_py_next(&i);)
        WFS_TRY(add_item(c, &i, &missing, error));
    return wfs_missing_report(&missing, wfs_source_path(c->builder->source), error);
}

/* So that remote files fetch what describes each chunk together. AHEAD holds them meanwhile. */
static int announce_items(const checkpoint *c, wfs_layout *ahead, wfs_error *error)
{
    for (const item *it = c->items; it < c->items + c->item_count; it++) {
        wfs_source *source = c->builder->manifest->sources[it->source];
        if (!wfs_within(it->offset, it->length, wfs_source_size(source)))
            continue;
        uint64_t end = c->builder->verifies ? it->length : wfs_min(CHUNK_END, it->length);
        WFS_TRY(wfs_layout_add(ahead, ahead->length, source, NULL, it->offset, end, error));
        WFS_TRY(wfs_layout_add(ahead, ahead->length, source, NULL, it->offset + it->length - end,
                               end, error));
    }
    WFS_TRY(wfs_layout_hold(ahead, error));
    return wfs_layout_announce(ahead, 0, ahead->length, error);
}

static int hold(checkpoint *c, wfs_source *source, wfs_error *error)
{
    if (c->held == source)
        return 0;
    WFS_TRY(wfs_source_hold(source, error));
    if (c->held)
        wfs_source_release(c->held);
    c->held = source;
    return 0;
}

/* Gives the builder the tensors of one item, under NAME. */
static int read_item(checkpoint *c, wfs_slice name, const uint64_t *offsets, int rank,
                     wfs_error *error)
{
    wfs_builder *builder = c->builder;
    if (!set_key(c, name, offsets, rank))
        return wfs_fail_memory(error);
    uint32_t found = wfs_table_get(&c->by_key, c->key.data, c->key.length);
    if (found == WFS_ABSENT)
        return wfs_builder_fail_tensor(builder, name, error, "a chunk of it has no place");
    if (c->chunks++ == MAX_CHUNKS)
        return wfs_builder_fail(builder, error, "more chunks than the limit of %d", MAX_CHUNKS);
    item *it = &c->items[found];
    if (it->is_read)
        return wfs_builder_fail_tensor(builder, name, error, "a chunk of it is listed twice");
    it->is_read = true;
    wfs_source *metadata = builder->source;
    WFS_TRY(hold(c, builder->manifest->sources[it->source], error));
    builder->source = c->held;
    builder->shard = it->source;
    /* There may be more chunks than one pickle may have tensors, so a sound one costs nothing. */
    for (size_t pass = 0; pass < 2; pass++) {
        c->cost.steps[pass] = wfs_sub_sat(c->cost.steps[pass], 4 * WFS_MAX_RANK);
        c->cost.name_bytes[pass] = wfs_sub_sat(c->cost.name_bytes[pass], name.length);
    }
    int result = wfs_within(it->offset, it->length, wfs_source_size(c->held))
                     ? wfs_torch_read_saved(&(wfs_torch){builder, .cost = &c->cost, .prefix = name},
                                            (wfs_extent){it->offset, it->length}, error)
                     : wfs_builder_truncated(builder, it->offset + it->length, error);
    builder->source = metadata;
    builder->shard = 0;
    return result;
}

static bool read_box(const wfs_pickle *p, wfs_value chunk, const wfs_box *whole, int rank,
                     wfs_box *b)
{
    if (wfs_py_counts(p, wfs_py_member(p, chunk, "offsets"), b->offsets, WFS_MAX_RANK) != rank ||
        wfs_py_counts(p, wfs_py_member(p, chunk, "sizes"), b->sizes, WFS_MAX_RANK) != rank)
        return false;
    for (int i = 0; i < rank; i++)
        if (!b->sizes[i])
            return true;
    for (int i = 0; i < rank; i++)
        if (!wfs_within(b->offsets[i], b->sizes[i], whole->sizes[i]))
            return false;
    return true;
}

/* Takes the tensor that the chunk's item added back from the builder, as a part. */
static int read_chunk(checkpoint *c, wfs_tiling *tiling, const wfs_box *b, uint64_t elements,
                      uint64_t *unit, wfs_error *error)
{
    const wfs_tensor_spec *spec = &tiling->spec;
    wfs_manifest *manifest = c->builder->manifest;
    size_t before = manifest->tensor_count;
    WFS_TRY(read_item(c, spec->name, b->offsets, (int)spec->rank, error));
    const wfs_manifest_tensor *stored =
        manifest->tensor_count > before ? &manifest->tensors[before] : NULL;
    /* F4 has a longer last dimension here than in torch. */
    size_t compared = spec->dtype == WFS_DTYPE_F4 ? wfs_sub_sat(spec->rank, 1) : spec->rank;
    if (stored && !*unit)
        *unit = stored->info.size / elements;
    if (!stored || stored->dtype != spec->dtype || stored->part_of || !*unit ||
        stored->info.size / *unit != elements || stored->info.size % *unit ||
        stored->info.rank < spec->rank ||
        memcmp(stored->info.shape, b->sizes, compared * sizeof(uint64_t)) != 0)
        return wfs_builder_fail_tensor(c->builder, spec->name, error,
                                       "a chunk of it has another dtype or shape than it should");
    manifest->tensor_count = before;
    return wfs_tiling_add(tiling, b, *unit, wfs_data_of(stored), error);
}

static wfs_torch_type type_of(const wfs_pickle *p, wfs_value description)
{
    wfs_value properties = wfs_py_member(p, description, "properties");
    wfs_value dtype = wfs_py_member(p, properties, "dtype");
    if (!dtype)
        wfs_py_unpack(p, wfs_py_state(p, properties), &dtype, 1);
    return wfs_torch_dtype(wfs_torch_name(p, dtype));
}

static int read_tensor(checkpoint *c, wfs_slice name, wfs_value description, wfs_error *error)
{
    const wfs_pickle *p = &c->pickle;
    wfs_torch_type type = type_of(p, description);
    WFS_AUTO(wfs_tiling) tiling = {c->builder,
                                   {name, .dtype = type.dtype, .dtype_name = type.name}};
    uint64_t elements;
    int rank =
        wfs_py_counts(p, wfs_py_member(p, description, "size"), tiling.whole.sizes, WFS_MAX_RANK);
    tiling.spec.rank = (size_t)rank;
    if (rank < 0 || rank > WFS_MAX_RANK ||
        !wfs_shape_elements(tiling.whole.sizes, tiling.spec.rank, &elements))
        return wfs_builder_fail_tensor(c->builder, name, error, "its shape is damaged");
    uint64_t unit = type.unit;
    for (wfs_py_items i = wfs_py_iterate(p, wfs_py_member(p, description, "chunks"));
         wfs_py_next(&i);) {
        wfs_box b;
        uint64_t count;
        if (!read_box(p, i.value, &tiling.whole, rank, &b) ||
            !wfs_shape_elements(b.sizes, tiling.spec.rank, &count))
            return wfs_builder_fail_tensor(c->builder, name, error, "a chunk lies outside it");
        if (count)
            WFS_TRY(read_chunk(c, &tiling, &b, count, &unit, error));
        else if (c->chunks++ == MAX_CHUNKS)
            return wfs_builder_fail(c->builder, error, "more chunks than the limit of %d",
                                    MAX_CHUNKS);
    }
    if (!wfs_tiling_is_filled(&tiling))
        return wfs_builder_fail_tensor(c->builder, name, error,
                                       "its chunks overlap, or do not fill it");
    if (__builtin_mul_overflow(elements, unit, &tiling.spec.size))
        return wfs_builder_fail_tensor(c->builder, name, error, "its size overflows");
    return wfs_tiling_finish(&tiling, error);
}

int wfs_torch_read_distributed(wfs_builder *builder, wfs_extent head, const wfs_archive *tar,
                               const char *folder, wfs_error *error)
{
    if (builder->shard_count > 1)
        return wfs_builder_fail(builder, error,
                                "a distributed checkpoint cannot be a shard of another");
    WFS_AUTO(checkpoint) c = {builder, tar, folder};
    wfs_region file = wfs_region_of(head);
    WFS_AUTO(wfs_pickle_input) input = wfs_pickle_input_of(builder, &file);
    input.is_roomy = true;
    WFS_TRY(wfs_pickle_load(&c.pickle, &input, error));
    WFS_TRY(read_items(&c, error));
    WFS_AUTO(wfs_layout) ahead = {0};
    if (!wfs_source_is_local(builder->source))
        WFS_TRY(announce_items(&c, &ahead, error));
    const wfs_pickle *p = &c.pickle;
    wfs_value entries = wfs_py_member(p, p->root, "state_dict_metadata");
    if (!entries)
        return wfs_builder_fail(builder, error, "it has no table of tensors");
    c.cost = (wfs_walk_cost){0};
    for (wfs_py_items i = wfs_py_iterate(p, entries); wfs_py_next(&i);) {
        wfs_slice name = wfs_py_string(p, i.key);
        WFS_TRY(wfs_slice_is(wfs_py_name(p, i.value), "BytesStorageMetadata")
                    ? read_item(&c, name, NULL, -1, error)
                    : read_tensor(&c, name, i.value, error));
    }
    wfs_builder_sort(builder, 0);
    return 0;
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    return wfs_torch_read_distributed(builder, wfs_region_of_file(builder->source).extent, NULL, "",
                                      error);
}

const wfs_reader wfs_distributed_reader = {"pytorch-distributed", recognises, read_file,
                                           .list_companions = list_companions};

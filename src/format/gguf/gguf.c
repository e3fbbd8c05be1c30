/* Reads GGUF: metadata, a table of tensors, then their data from the next aligned offset. */
#include "format/gguf/gguf.h"

#include <stdio.h>
#include <string.h>

#include "format/reader.h"

/* Headers are read from end to end, and a vocabulary makes them megabytes long. */
#define WINDOW (256 * WFS_KIB)

/* The first id that ggml's forks have given to types of their own. */
#define FIRST_CONTESTED_TYPE 31

typedef struct entry {
    wfs_slice name;
    uint64_t *shape;
    uint32_t rank;
    uint32_t type;
    uint64_t offset; /* from the start of the data */
    uint64_t size;   /* by its type and shape; 0 if the type is unknown */
} entry;

typedef struct table {
    entry *entries;
    size_t count;
    uint64_t data_start;
    wfs_pool pool;
} table;

#define fail_entry(gguf, e, ...) wfs_builder_fail_tensor((gguf)->builder, (e)->name, __VA_ARGS__)

static void table_clear(table *t)
{
    free(t->entries);
    wfs_pool_clear(&t->pool);
}

static void wfs_gguf_clear(wfs_gguf *gguf)
{
    wfs_stream_clear(&gguf->stream);
    wfs_text_clear(&gguf->string);
}

static bool recognises(const wfs_head *head)
{
    return wfs_head_starts(head, WFS_GGUF_MAGIC, strlen(WFS_GGUF_MAGIC));
}

static wfs_dtype dtype_of(const entry *e)
{
    return e->type < WFS_COUNT(wfs_ggml_types) ? wfs_ggml_types[e->type] : WFS_DTYPE_UNKNOWN;
}

static int read_version(wfs_gguf *gguf, wfs_error *error)
{
    uint64_t version;
    gguf->stream.at = strlen(WFS_GGUF_MAGIC);
    WFS_TRY(wfs_gguf_number(gguf, 4, &version, error));
    gguf->big_endian = version && !(version & 0xffff);
    if (gguf->big_endian)
        version = __builtin_bswap32((uint32_t)version);
    if (version != 2 && version != 3)
        return wfs_builder_fail(gguf->builder, error,
                                "GGUF version %ju is unsupported; versions 2 and 3 are read",
                                (uintmax_t)version);
    return 0;
}

static int measure(const wfs_gguf *gguf, entry *e, wfs_error *error)
{
    wfs_dtype dtype = dtype_of(e);
    if (dtype == WFS_DTYPE_UNKNOWN)
        return 0;
    if (wfs_dtype_size(dtype, e->shape, e->rank, &e->size) == -EOVERFLOW)
        return fail_entry(gguf, e, error, "its shape overflows");
    const wfs_dtype_info *info = wfs_dtype_describe(dtype);
    if ((e->rank ? e->shape[e->rank - 1] : 1) % info->block_elements)
        return fail_entry(gguf, e, error, "its rows are not whole %s blocks of %u elements",
                          info->name, info->block_elements);
    return 0;
}

static int read_entry(wfs_gguf *gguf, table *t, wfs_error *error)
{
    uint64_t number;
    WFS_TRY(wfs_gguf_string(gguf, WFS_MAX_NAME, &gguf->string, error));
    entry e = {
        {wfs_pool_copy(&t->pool, gguf->string.data, gguf->string.length), gguf->string.length}};
    if (!e.name.bytes)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_gguf_number(gguf, 4, &number, error));
    if (number > WFS_MAX_RANK)
        return fail_entry(gguf, &e, error, "more dimensions than the limit of %d", WFS_MAX_RANK);
    e.rank = (uint32_t)number;
    e.shape = wfs_pool_new(&t->pool, e.rank * sizeof(uint64_t));
    if (!e.shape)
        return wfs_fail_memory(error);
    for (size_t i = e.rank; i-- > 0;)
        WFS_TRY(wfs_gguf_number(gguf, 8, &e.shape[i], error));
    WFS_TRY(wfs_gguf_number(gguf, 4, &number, error));
    e.type = (uint32_t)number;
    WFS_TRY(wfs_gguf_number(gguf, 8, &e.offset, error));
    WFS_TRY(measure(gguf, &e, error));
    if (!wfs_within(e.offset, e.size, INT64_MAX / 2))
        return fail_entry(gguf, &e, error, "its offset overflows");
    if (!WFS_APPEND(t->entries, t->count, e))
        return wfs_fail_memory(error);
    return 0;
}

static bool is_empty(const entry *e)
{
    uint64_t elements;
    return wfs_shape_elements(e->shape, e->rank, &elements) && elements == 0;
}

static int compare_entries(const void *left, const void *right)
{
    const entry *a = left;
    const entry *b = right;
    if (a->offset != b->offset)
        return wfs_compare(a->offset, b->offset);
    int order = is_empty(b) - is_empty(a);
    return order ? order : strcmp(a->name.bytes, b->name.bytes);
}

/* The bytes from E to the next tensor, or to the end of the file. */
static uint64_t room_of(const wfs_gguf *gguf, const table *t, const entry *e)
{
    uint64_t end = e + 1 < t->entries + t->count
                       ? e[1].offset
                       : wfs_sub_sat(wfs_source_size(gguf->builder->source), t->data_start);
    return wfs_sub_sat(end, e->offset);
}

/* An id means something else in this file if a tensor of that type does not fill its room. The last
 * tensor's room says nothing, since the file may be truncated or have trailing bytes. */
static uint64_t find_foreign_types(const wfs_gguf *gguf, const table *t)
{
    _Static_assert(WFS_COUNT(wfs_ggml_types) <= 64, "a bit for each type");
    uint64_t foreign = 0;
    for (const entry *e = t->entries; e + 1 < t->entries + t->count; e++) {
        uint64_t room = room_of(gguf, t, e);
        if (e->type >= FIRST_CONTESTED_TYPE && dtype_of(e) != WFS_DTYPE_UNKNOWN && room &&
            (room < e->size || room > wfs_round_up(e->size, gguf->alignment)))
            foreign |= (uint64_t)1 << e->type;
    }
    return foreign;
}

static int add_entry(wfs_gguf *gguf, const table *t, const entry *e, wfs_dtype dtype,
                     wfs_error *error)
{
    char type_name[32] = "";
    uint64_t room = room_of(gguf, t, e);
    uint64_t size = e->size;
    bool last = e + 1 == t->entries + t->count;
    if (!dtype) {
        size = is_empty(e) ? 0 : room;
        snprintf(type_name, sizeof(type_name), WFS_GGUF_UNKNOWN_TYPE "%u", e->type);
    }
    bool lacks_room = !is_empty(e) && (size > room || !size);
    if (lacks_room && last)
        return wfs_builder_truncated(gguf->builder, t->data_start + e->offset + wfs_max(size, 1),
                                     error);
    if (lacks_room)
        return fail_entry(
            gguf, e, error,
            "it overlaps tensor %.*s: its type and shape need %ju bytes, but it has %ju",
            WFS_SLICE_ARGS(e[1].name), (uintmax_t)size, (uintmax_t)room);
    if (room > wfs_round_up(size, gguf->alignment))
        wfs_builder_warn(gguf->builder, "tensor %.*s is followed by %ju %s",
                         WFS_SLICE_ARGS(e->name), (uintmax_t)(room - size),
                         last ? "trailing bytes" : "bytes of a hole, or its type is a fork's");

    wfs_extent extent = {size ? t->data_start + e->offset : gguf->stream.at, size};
    wfs_decoder decoder = wfs_decoder_new(extent, dtype);
    if (gguf->big_endian && !wfs_decoder_set_big_endian(&decoder))
        return fail_entry(gguf, e, error, "big-endian %s is unsupported",
                          wfs_dtype_describe(dtype)->name);
    wfs_tensor_spec spec = {.name = e->name,
                            .dtype = dtype,
                            .dtype_name = wfs_slice_of(type_name),
                            .shape = e->shape,
                            .rank = e->rank,
                            .size = size};
    return wfs_builder_decoded(gguf->builder, spec, &decoder, error);
}

static int add_entries(wfs_gguf *gguf, table *t, wfs_error *error)
{
    if (!t->count)
        return 0;
    qsort(t->entries, t->count, sizeof(entry), compare_entries);
    uint64_t foreign = find_foreign_types(gguf, t);
    /* The last first, so that a truncated file is reported with its whole size. */
    const entry *last = &t->entries[t->count - 1];
    uint64_t end = t->data_start + last->offset;
    if (dtype_of(last) && !(foreign >> last->type & 1))
        end += last->size;
    if (end > wfs_source_size(gguf->builder->source) && !is_empty(last))
        return wfs_builder_truncated(gguf->builder, end, error);
    for (const entry *e = t->entries; e <= last; e++) {
        bool known = dtype_of(e) && !(foreign >> e->type & 1);
        WFS_TRY(add_entry(gguf, t, e, known ? dtype_of(e) : WFS_DTYPE_UNKNOWN, error));
    }
    return 0;
}

static int check_split(const wfs_gguf *gguf, wfs_error *error)
{
    const wfs_builder *builder = gguf->builder;
    /* Merging splits leaves a count of 0 behind. */
    if (gguf->split_count == WFS_GGUF_UNSET || gguf->split_count == 0)
        return 0;
    if (gguf->split_count != builder->shard_count)
        return wfs_builder_fail(builder, error,
                                "it is one of %ju splits, but %zu were found; the others are "
                                "missing, or are not named NAME-00001-of-%05ju.gguf and so on",
                                (uintmax_t)gguf->split_count, builder->shard_count,
                                (uintmax_t)gguf->split_count);
    if (gguf->split_number != WFS_GGUF_UNSET && gguf->split_number != builder->shard)
        return wfs_builder_fail(builder, error, "its name makes it split %zu, but it is split %ju",
                                builder->shard + 1, (uintmax_t)gguf->split_number + 1);
    if (builder->shard + 1 == builder->shard_count && gguf->split_tensors != WFS_GGUF_UNSET &&
        gguf->split_tensors != builder->manifest->tensor_count)
        return wfs_builder_fail(builder, error, "the splits should hold %ju tensors, but hold %zu",
                                (uintmax_t)gguf->split_tensors, builder->manifest->tensor_count);
    return 0;
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    WFS_AUTO(wfs_gguf) gguf = {.builder = builder,
                               .stream = {builder->source, WINDOW},
                               .alignment = WFS_GGUF_UNSET,
                               .split_number = WFS_GGUF_UNSET,
                               .split_count = WFS_GGUF_UNSET,
                               .split_tensors = WFS_GGUF_UNSET};
    uint64_t tensors;
    uint64_t pairs;
    WFS_TRY(read_version(&gguf, error));
    WFS_TRY(wfs_gguf_number(&gguf, 8, &tensors, error));
    WFS_TRY(wfs_gguf_number(&gguf, 8, &pairs, error));
    if (tensors > WFS_MAX_TENSORS)
        return wfs_builder_fail(builder, error, "more tensors than the limit of %d",
                                WFS_MAX_TENSORS);
    WFS_TRY(wfs_gguf_metadata(&gguf, pairs, error));
    if (gguf.alignment == WFS_GGUF_UNSET)
        gguf.alignment = WFS_GGUF_USUAL_ALIGNMENT;
    if (gguf.alignment == 0 || gguf.alignment > INT32_MAX)
        return wfs_builder_fail(builder, error, "general.alignment cannot be %ju",
                                (uintmax_t)gguf.alignment);

    WFS_AUTO(table) t = {0};
    while (t.count < tensors)
        WFS_TRY(read_entry(&gguf, &t, error));
    t.data_start = wfs_round_up(gguf.stream.at, gguf.alignment);
    WFS_TRY(add_entries(&gguf, &t, error));
    return check_split(&gguf, error);
}

const wfs_reader wfs_gguf_reader = {"gguf", recognises, read_file};

#include "format/safetensors/pieces.h"

#include "base/size.h"
#include "format/boxes.h"
#include "format/files/file_name.h"
#include "format/files/fileset.h"
#include "format/reader.h"
#include "format/shards.h"

#define INFO_KEY "DCP_SHARDING_INFO"
/* What is compared at a time, of a piece that two ranks have. */
#define BATCH (256 * WFS_KIB)

typedef struct piece {
    wfs_manifest_tensor stored;
    const uint64_t *offsets; /* as many as its rank */
} piece;

typedef struct joining {
    wfs_builder *builder;
    piece *pieces;
    size_t count;
    wfs_pool pool;
} joining;

static void joining_clear(joining *j)
{
    free(j->pieces);
    wfs_pool_clear(&j->pool);
}

#define fail_piece(j, p, error, format, ...)                                                       \
    wfs_fail((error), EIO, "%s: tensor %s: " format,                                               \
             wfs_source_path((j)->builder->manifest->sources[(p)->stored.source]),                 \
             (p)->stored.info.name, ##__VA_ARGS__)

/* The value is a string, which holds JSON in turn. INFO stays NULL unless that is an object. */
static int parse_info(const wfs_metadatum *datum, json_t **info, wfs_error *error)
{
    WFS_AUTOPTR(json_t) string = NULL;
    WFS_AUTOPTR(json_t) inner = NULL;
    WFS_TRY(wfs_json_load(wfs_slice_of(datum->json), JSON_DECODE_ANY, &string, NULL, error));
    if (json_is_string(string))
        WFS_TRY(wfs_json_load(wfs_slice_of(json_string_value(string)), 0, &inner, NULL, error));
    if (json_is_object(inner))
        *info = WFS_STEAL(inner);
    return 0;
}

static bool read_offsets(const json_t *info, const wfs_manifest_tensor *stored, uint64_t *offsets)
{
    const wfs_tensor *tensor = &stored->info;
    const json_t *list = json_object_get(json_object_get(info, tensor->name), "saved_offsets");
    if (!json_is_array(list) || json_array_size(list) != tensor->rank)
        return false;
    for (size_t i = 0; i < tensor->rank; i++) {
        const json_t *number = json_array_get(list, i);
        if (!json_is_integer(number) || json_integer_value(number) < 0)
            return false;
        offsets[i] = (uint64_t)json_integer_value(number);
    }
    return true;
}

/* Takes the file's tensors back from the builder. Without offsets they start at 0, as for torch. */
static int read_pieces(joining *j, size_t shard, wfs_error *error)
{
    wfs_builder *builder = j->builder;
    wfs_manifest *manifest = builder->manifest;
    WFS_TRY(wfs_shard_read(builder, shard, error));
    wfs_metadatum *datum = wfs_builder_find_metadatum(builder, wfs_slice_of(INFO_KEY));
    WFS_AUTOPTR(json_t) info = NULL;
    if (datum)
        WFS_TRY(parse_info(datum, &info, error));
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        piece p = {manifest->tensors[i]};
        uint64_t offsets[WFS_MAX_RANK] = {0};
        if (datum && !read_offsets(info, &p.stored, offsets))
            return fail_piece(j, &p, error, INFO_KEY " does not say where its piece starts");
        if (j->count == WFS_MAX_TENSORS)
            return wfs_builder_fail(builder, error, "more pieces than the limit of %d",
                                    WFS_MAX_TENSORS);
        p.offsets = wfs_pool_copy(&j->pool, offsets, p.stored.info.rank * sizeof(*offsets));
        if (!p.offsets || !WFS_APPEND(j->pieces, j->count, p))
            return wfs_fail_memory(error);
    }
    manifest->tensor_count = 0;
    if (datum)
        wfs_builder_remove_metadatum(builder, datum);
    return 0;
}

static int compare_names(const piece *a, const piece *b)
{
    const wfs_tensor *x = &a->stored.info;
    const wfs_tensor *y = &b->stored.info;
    if (x->name_length != y->name_length)
        return wfs_compare(x->name_length, y->name_length);
    return memcmp(x->name, y->name, x->name_length);
}

static int compare_boxes(const piece *a, const piece *b)
{
    size_t rank = a->stored.info.rank;
    if (rank != b->stored.info.rank)
        return wfs_compare(rank, b->stored.info.rank);
    int order = memcmp(a->offsets, b->offsets, rank * sizeof(uint64_t));
    if (order)
        return order;
    return memcmp(a->stored.info.shape, b->stored.info.shape, rank * sizeof(uint64_t));
}

static int compare_pieces(const void *left, const void *right)
{
    const piece *a = left;
    const piece *b = right;
    int order = compare_names(a, b);
    if (!order)
        order = compare_boxes(a, b);
    return order ? order : wfs_compare(a->stored.source, b->stored.source);
}

static int read_bytes(const joining *j, const piece *p, uint64_t at, void *to, size_t length,
                      wfs_error *error)
{
    wfs_source *source = j->builder->manifest->sources[p->stored.source];
    if (p->stored.decoder)
        return wfs_decoder_read(p->stored.decoder, NULL, source, at, to, length, error);
    return wfs_source_read(source, p->stored.source_offset + at, to, length, error);
}

/* torch's planner gives a replica to one rank alone, unless the ranks save without one another. */
static int check_replica(const joining *j, const piece *a, const piece *b, wfs_error *error)
{
    uint64_t size = a->stored.info.size;
    WFS_AUTOFREE char *bytes = malloc(2 * BATCH);
    if (!bytes)
        return wfs_fail_memory(error);
    for (uint64_t at = 0; at < size; at += BATCH) {
        size_t length = wfs_min(size - at, BATCH);
        WFS_TRY(read_bytes(j, a, at, bytes, length, error));
        WFS_TRY(read_bytes(j, b, at, bytes + BATCH, length, error));
        if (memcmp(bytes, bytes + BATCH, length) != 0)
            return fail_piece(j, b, error, "%s has other values for the same piece of it",
                              wfs_source_path(j->builder->manifest->sources[a->stored.source]));
    }
    return 0;
}

/* In torch's elements, of which one holds two of F4. Sets UNIT to their size; 0 if it is empty. */
static bool box_of(const piece *p, wfs_box *box, uint64_t *unit)
{
    const wfs_tensor *tensor = &p->stored.info;
    memcpy(box->offsets, p->offsets, tensor->rank * sizeof(uint64_t));
    memcpy(box->sizes, tensor->shape, tensor->rank * sizeof(uint64_t));
    if (p->stored.dtype == WFS_DTYPE_F4 && tensor->rank)
        box->sizes[tensor->rank - 1] /= 2;
    uint64_t elements = 0;
    wfs_shape_elements(box->sizes, tensor->rank, &elements);
    *unit = elements ? tensor->size / elements : 0;
    return *unit * elements == tensor->size && (*unit || !elements);
}

/* Sets the sizes of WHOLE, and UNIT, from the COUNT PIECES of one tensor. */
static int measure(const joining *j, const piece *pieces, size_t count, wfs_box *whole,
                   uint64_t *unit, wfs_error *error)
{
    const wfs_tensor *first = &pieces->stored.info;
    for (const piece *p = pieces; p < pieces + count; p++) {
        wfs_box box;
        uint64_t own_unit;
        if (p->stored.info.rank != first->rank || strcmp(p->stored.info.dtype, first->dtype) != 0)
            return fail_piece(j, p, error, "its pieces differ in dtype or in dimensions");
        if (!box_of(p, &box, &own_unit) || (own_unit && *unit && own_unit != *unit))
            return fail_piece(j, p, error, "its pieces cannot be joined in whole bytes");
        *unit = wfs_max(*unit, own_unit);
        for (size_t i = 0; i < first->rank; i++) {
            if (!wfs_within(box.offsets[i], box.sizes[i], INT64_MAX))
                return fail_piece(j, p, error, "its size overflows");
            whole->sizes[i] = wfs_max(whole->sizes[i], box.offsets[i] + box.sizes[i]);
        }
    }
    return 0;
}

/* A failure names the file of the piece that it is about. */
static int place_pieces(const joining *j, const piece *pieces, size_t count, wfs_tiling *tiling,
                        wfs_error *error)
{
    for (const piece *p = pieces; p < pieces + count; p++) {
        wfs_box box;
        uint64_t unit;
        box_of(p, &box, &unit);
        j->builder->source = j->builder->manifest->sources[p->stored.source];
        if (p > pieces && compare_boxes(p - 1, p) == 0)
            WFS_TRY(check_replica(j, p - 1, p, error));
        else if (unit)
            WFS_TRY(wfs_tiling_add(tiling, &box, unit, wfs_data_of(&p->stored), error));
    }
    if (!wfs_tiling_is_filled(tiling))
        return fail_piece(j, pieces, error,
                          "its pieces overlap, or do not fill it; a rank's file may be missing, or "
                          "be left from another save");
    return 0;
}

static int join_tensor(const joining *j, const piece *pieces, size_t count, wfs_error *error)
{
    const wfs_manifest_tensor *first = &pieces->stored;
    WFS_AUTO(wfs_tiling) tiling = {j->builder};
    tiling.spec = (wfs_tensor_spec){.name = {first->info.name, first->info.name_length},
                                    .dtype = first->dtype,
                                    .dtype_name = wfs_slice_of(first->info.dtype),
                                    .rank = first->info.rank};
    uint64_t unit = 0;
    uint64_t elements;
    WFS_TRY(measure(j, pieces, count, &tiling.whole, &unit, error));
    if (!wfs_shape_elements(tiling.whole.sizes, tiling.spec.rank, &elements) ||
        __builtin_mul_overflow(elements, unit, &tiling.spec.size))
        return fail_piece(j, pieces, error, "its size overflows");
    WFS_TRY(place_pieces(j, pieces, count, &tiling, error));
    return wfs_tiling_finish(&tiling, error);
}

/* A rank that has nothing to save writes no file, so none of these gaps is a certain fault. */
static int tell_gaps(wfs_builder *builder, wfs_error *error)
{
    const wfs_fileset *fileset = builder->fileset;
    WFS_AUTOFREE bool *has_number = calloc(WFS_MAX_SHARDS + 1, sizeof(bool));
    if (!has_number)
        return wfs_fail_memory(error);
    uint32_t last_rank = 0;
    uint32_t total = 0;
    for (size_t i = 0; i < fileset->shard_count; i++) {
        wfs_rank_file file = {0};
        wfs_rank_file_name(fileset->files[i].name, &file);
        if (file.rank > last_rank + 1)
            WFS_TRY(wfs_manifest_omit(builder->manifest, error,
                                      "%s: no file starts with shard-%05u; unless that rank had "
                                      "nothing to save, its tensors are missing",
                                      fileset->directory, last_rank + 1));
        last_rank = file.rank;
        has_number[file.numbering.number] = true;
        total = (uint32_t)wfs_max(total, file.numbering.total);
    }
    for (uint32_t number = 1; number <= total; number++)
        if (!has_number[number])
            return wfs_manifest_omit(builder->manifest, error,
                                     "%s: no rank has a file model-%05u-of-%05u; unless there was "
                                     "nothing to save in it, its tensors are missing",
                                     fileset->directory, number, total);
    if (last_rank > 1)
        return 0;
    return wfs_manifest_omit(builder->manifest, error,
                             "%s: only the first rank's files are there; if other ranks saved too, "
                             "its tensors are just that rank's pieces",
                             fileset->directory);
}

int wfs_pieces_join(wfs_builder *builder, wfs_error *error)
{
    WFS_AUTO(joining) j = {builder};
    for (size_t shard = 0; shard < builder->manifest->shard_count; shard++)
        WFS_TRY(read_pieces(&j, shard, error));
    wfs_builder_close_metadata(builder);
    if (j.count)
        qsort(j.pieces, j.count, sizeof(*j.pieces), compare_pieces);
    for (size_t start = 0, end = 0; start < j.count; start = end) {
        while (end < j.count && compare_names(&j.pieces[start], &j.pieces[end]) == 0)
            end++;
        WFS_TRY(join_tensor(&j, j.pieces + start, end - start, error));
    }
    wfs_builder_sort(builder, 0);
    return tell_gaps(builder, error);
}

static bool has_later_piece(const wfs_manifest *manifest, const json_t *info)
{
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        uint64_t offsets[WFS_MAX_RANK];
        if (!read_offsets(info, &manifest->tensors[i], offsets))
            continue;
        for (size_t dimension = 0; dimension < manifest->tensors[i].info.rank; dimension++)
            if (offsets[dimension])
                return true;
    }
    return false;
}

/* torch also writes offsets, all 0, when one process saves the whole as model-N-of-M. */
int wfs_pieces_mark(wfs_builder *builder, wfs_error *error)
{
    wfs_manifest *manifest = builder->manifest;
    const wfs_metadatum *datum = wfs_builder_find_metadatum(builder, wfs_slice_of(INFO_KEY));
    if (!datum || manifest->format != wfs_safetensors_reader.format)
        return 0;
    const char *path = wfs_source_path(manifest->sources[0]);
    const char *name = builder->fileset->files[0].name;
    WFS_AUTOPTR(json_t) info = NULL;
    WFS_TRY(parse_info(datum, &info, error));
    if (!wfs_rank_file_name(name, NULL) && !has_later_piece(manifest, info)) {
        wfs_numbering numbering;
        char checkpoint[NAME_MAX + 1];
        if (!wfs_shard_name(name, &numbering, checkpoint))
            wfs_manifest_warn(manifest,
                              "%s: torch.distributed.checkpoint wrote it under another name; if "
                              "that began with shard-, its tensors are one rank's pieces",
                              path);
        return 0;
    }
    for (size_t i = 0; i < manifest->tensor_count; i++)
        manifest->tensors[i].part_of = WFS_WHOLE_SHARDED;
    return wfs_manifest_omit(manifest, error,
                             "%s: it holds one rank's pieces of a distributed checkpoint "
                             "(" INFO_KEY "); for whole tensors, name the directory that has every "
                             "rank's shard-N-model-N-of-N.safetensors",
                             path);
}

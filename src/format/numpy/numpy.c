/* Reads NumPy's files: an .npy is a header and one array, and an .npz is a zip of those. */
#include <string.h>

#include "base/path.h"
#include "decode/extent.h"
#include "format/builder.h"
#include "format/files/unread.h"
#include "format/io/stream.h"
#include "format/io/zip.h"
#include "format/numpy/descr.h"
#include "format/numpy/npy.h"
#include "format/pytorch/containers.h"

#define SUFFIX ".npy"
#define EMPTY_ZIP "PK\5\6"
/* The magic and the version, before a length of two bytes, or of four from version 2 on. */
#define PREAMBLE 8
/* Only a structured array needs more. */
#define MAX_HEADER 65535
/* One read takes in the header that NumPy writes for any shape of a few dimensions. */
#define USUAL_HEADER 256
/* What a hostile archive's headers may cost in all: a usual one for each of the most tensors. */
#define MAX_HEADER_BYTES ((uint64_t)WFS_MAX_TENSORS * 128)

typedef struct array {
    wfs_builder *builder;
    wfs_slice name;
    wfs_extent extent;
    bool is_member;
    wfs_walk_cost *cost;
    uint64_t data_start;
    wfs_npy_header header;
} array;

#define fail_array(a, error, ...)                                                                  \
    wfs_builder_fail_tensor((a)->builder, (a)->name, (error), __VA_ARGS__)

static int require(const array *a, uint64_t size, wfs_error *error)
{
    if (size <= a->extent.size)
        return 0;
    if (a->is_member)
        return fail_array(a, error, "truncated: %ju bytes expected, but it has %ju",
                          (uintmax_t)size, (uintmax_t)a->extent.size);
    return wfs_builder_truncated(a->builder, size, error);
}

static int read_start(const array *a, wfs_text *text, size_t length, wfs_error *error)
{
    wfs_text_reset(text);
    char *bytes = wfs_text_extend(text, length);
    if (bytes)
        return wfs_extent_read_start(&a->extent, a->builder->source, bytes, length, error);
    return wfs_fail_memory(error);
}

static int read_header(array *a, wfs_text *text, wfs_error *error)
{
    WFS_TRY(require(a, PREAMBLE + 4, error));
    WFS_TRY(read_start(a, text, wfs_min(a->extent.size, USUAL_HEADER), error));
    if (memcmp(text->data, WFS_NPY_MAGIC, strlen(WFS_NPY_MAGIC)) != 0)
        return fail_array(a, error, "it does not start as an .npy file does");
    unsigned version = (unsigned char)text->data[strlen(WFS_NPY_MAGIC)];
    if (version < 1 || version > 3)
        return fail_array(a, error, ".npy version %u is unsupported", version);
    size_t field = version == 1 ? 2 : 4;
    uint64_t length = wfs_number_at(text->data + PREAMBLE, field, false);
    if (length > MAX_HEADER)
        return fail_array(a, error, "a header of %ju bytes is over the limit of %d",
                          (uintmax_t)length, MAX_HEADER);
    a->data_start = PREAMBLE + field + length;
    WFS_TRY(require(a, a->data_start, error));
    if (a->data_start > text->length)
        WFS_TRY(read_start(a, text, a->data_start, error));
    if (!wfs_npy_parse((wfs_slice){text->data + PREAMBLE + field, length}, &a->header))
        return fail_array(a, error, "its header is damaged");
    if (a->header.rank > WFS_MAX_RANK)
        return fail_array(a, error, "more dimensions than the limit of %d", WFS_MAX_RANK);
    return 0;
}

/* The array is a pickle, and what is wanted are the arrays and tensors inside it. */
static int read_objects(const array *a, wfs_error *error)
{
    wfs_region region = {a->extent, a->data_start, a->extent.size - a->data_start};
    wfs_torch torch = {a->builder, .cost = a->cost,
                       .prefix = a->is_member ? a->name : (wfs_slice){0}};
    size_t found;
    WFS_TRY(wfs_torch_read_pickle(&torch, &region, &found, error));
    return found ? 0
                 : wfs_builder_leave_out(a->builder, a->name, error,
                                         "it holds Python objects, and no array");
}

static int read_array(array *a, wfs_error *error)
{
    WFS_AUTO(wfs_text) text = {0};
    WFS_TRY(read_header(a, &text, error));
    const wfs_npy_header *header = &a->header;
    wfs_tensor_spec spec = {.name = a->name, .shape = header->shape, .rank = header->rank};
    wfs_decoder decoder;
    if (wfs_slice_is(header->descr, "|O") || wfs_slice_starts(header->descr, "|O8"))
        return read_objects(a, error);
    if (header->structured || !wfs_npy_choose_dtype(header->descr, &spec, &decoder))
        return wfs_builder_leave_out(a->builder, a->name, error, WFS_NPY_NO_SUCH_DTYPE);
    decoder.stored.extent = a->extent;
    decoder.stored.start = a->data_start;
    uint64_t elements;
    if (!wfs_shape_elements(spec.shape, spec.rank, &elements) ||
        __builtin_mul_overflow(elements, decoder.unit, &spec.size) ||
        !wfs_within(a->data_start, spec.size, INT64_MAX))
        return fail_array(a, error, "its shape overflows");
    WFS_TRY(require(a, a->data_start + spec.size, error));
    if (a->data_start + spec.size < a->extent.size)
        WFS_TRY(wfs_builder_omit(a->builder, error,
                                 "tensor %.*s is followed by %ju trailing bytes, which are left "
                                 "out and may be further arrays",
                                 WFS_SLICE_ARGS(a->name),
                                 (uintmax_t)(a->extent.size - a->data_start - spec.size)));

    uint64_t strides[WFS_MAX_RANK];
    wfs_shape_strides(spec.shape, spec.rank, true, strides);
    if (header->fortran_order)
        WFS_TRY(wfs_builder_strides(a->builder, &spec, strides, &decoder, error));
    return wfs_builder_decoded(a->builder, spec, &decoder, error);
}

static int read_archive(wfs_builder *builder, wfs_error *error)
{
    WFS_AUTO(wfs_archive) zip = {0};
    WFS_TRY(wfs_zip_read(&zip, builder, wfs_region_of_file(builder->source).extent, error));
    wfs_walk_cost cost = {0};
    uint64_t header_bytes = 0;
    for (size_t i = 0; i < zip.count; i++) {
        const wfs_member *member = &zip.members[i];
        const char *name = wfs_path_name(member->name.bytes);
        bool has_weights = wfs_is_named_weights(name) || strcmp(name, "data.pkl") == 0;
        if (!wfs_slice_ends(member->name, SUFFIX) && has_weights) {
            WFS_TRY(wfs_builder_omit(builder, error, "zip member %.*s is left out; " WFS_UNZIP,
                                     WFS_SLICE_ARGS(member->name)));
            continue;
        }
        if (!wfs_slice_ends(member->name, SUFFIX)) {
            wfs_builder_warn(builder, "zip member %.*s is not an array, and is left out",
                             WFS_SLICE_ARGS(member->name));
            continue;
        }
        array a = {builder,
                   {member->name.bytes, member->name.length - strlen(SUFFIX)},
                   member->extent,
                   true,
                   &cost};
        WFS_TRY(read_array(&a, error));
        header_bytes += a.data_start;
        if (header_bytes > MAX_HEADER_BYTES)
            return wfs_builder_fail(builder, error, "the arrays' headers are over the limit of %s",
                                    WFS_SIZE(MAX_HEADER_BYTES));
    }
    return 0;
}

static bool is_npy(const wfs_head *head)
{
    return wfs_head_starts(head, WFS_NPY_MAGIC, strlen(WFS_NPY_MAGIC));
}

static bool recognises(const wfs_head *head)
{
    wfs_slice name;
    if (wfs_zip_first_name(head, &name))
        return wfs_slice_ends(name, SUFFIX) ||
               memmem(head->bytes, head->length, SUFFIX, strlen(SUFFIX));
    return is_npy(head) || wfs_head_starts(head, EMPTY_ZIP, strlen(EMPTY_ZIP));
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    if (wfs_head_starts(builder->head, EMPTY_ZIP, strlen(EMPTY_ZIP)))
        return 0;
    array a = {builder,
               wfs_slice_of("tensor"),
               {.size = wfs_source_size(builder->source)},
               .cost = &(wfs_walk_cost){{0}}};
    if (is_npy(builder->head))
        return read_array(&a, error);
    return read_archive(builder, error);
}

const wfs_reader wfs_numpy_reader = {"numpy", recognises, read_file};

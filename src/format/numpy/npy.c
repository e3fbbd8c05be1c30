#include "format/numpy/npy.h"

#include <ctype.h>
#include <string.h>

#include "base/size.h"

static const char *const codes[WFS_DTYPE_COUNT] = {
    [WFS_DTYPE_BOOL] = "b1", [WFS_DTYPE_U8] = "u1",    [WFS_DTYPE_I8] = "i1",
    [WFS_DTYPE_U16] = "u2",  [WFS_DTYPE_I16] = "i2",   [WFS_DTYPE_U32] = "u4",
    [WFS_DTYPE_I32] = "i4",  [WFS_DTYPE_U64] = "u8",   [WFS_DTYPE_I64] = "i8",
    [WFS_DTYPE_F16] = "f2",  [WFS_DTYPE_F32] = "f4",   [WFS_DTYPE_F64] = "f8",
    [WFS_DTYPE_C64] = "c8",  [WFS_DTYPE_C128] = "c16",
};

wfs_dtype wfs_npy_dtype(wfs_slice code)
{
    for (wfs_dtype dtype = 0; dtype < WFS_DTYPE_COUNT; dtype++)
        if (codes[dtype] && wfs_slice_is(code, codes[dtype]))
            return dtype;
    return WFS_DTYPE_UNKNOWN;
}

static void skip(wfs_slice *text, size_t length)
{
    text->bytes += length;
    text->length -= length;
}

/* Passes white space, and then TOKEN if that comes next. */
static bool accept(wfs_slice *text, const char *token)
{
    while (text->length && isspace((unsigned char)*text->bytes))
        skip(text, 1);
    if (!wfs_slice_starts(*text, token))
        return false;
    skip(text, strlen(token));
    return true;
}

static bool parse_string(wfs_slice *text, wfs_slice *string)
{
    accept(text, "u");
    if (!accept(text, "'") && !accept(text, "\""))
        return false;
    const char *end = memchr(text->bytes, text->bytes[-1], text->length);
    if (!end)
        return false;
    *string = (wfs_slice){text->bytes, (size_t)(end - text->bytes)};
    skip(text, string->length + 1);
    return true;
}

/* Saturates, so that a number that is too large fails as an overflow of the shape. */
static bool parse_count(wfs_slice *text, uint64_t *count)
{
    const char *start = text->bytes;
    for (*count = 0; text->length && isdigit((unsigned char)*text->bytes); skip(text, 1))
        *count =
            *count > INT64_MAX / 10 ? UINT64_MAX : *count * 10 + (uint64_t)(*text->bytes - '0');
    bool found = text->bytes > start;
    accept(text, "L"); /* Python 2 */
    return found;
}

static bool parse_shape(wfs_slice *text, wfs_npy_header *header)
{
    if (!accept(text, "("))
        return false;
    for (header->rank = 0; !accept(text, ")");) {
        uint64_t count;
        if (!parse_count(text, &count))
            return false;
        if (header->rank < WFS_COUNT(header->shape))
            header->shape[header->rank++] = count;
        if (!accept(text, ","))
            return accept(text, ")");
    }
    return true;
}

bool wfs_npy_parse(wfs_slice text, wfs_npy_header *header)
{
    enum {
        DESCR = 1,
        ORDER = 2,
        SHAPE = 4
    };
    unsigned seen = 0;
    *header = (wfs_npy_header){.descr = {"", 0}};
    if (!accept(&text, "{"))
        return false;
    while (!accept(&text, "}")) {
        wfs_slice key;
        if (!parse_string(&text, &key) || !accept(&text, ":"))
            return false;
        if (wfs_slice_is(key, "descr")) {
            header->structured = accept(&text, "[") || accept(&text, "(");
            if (header->structured || !parse_string(&text, &header->descr))
                return header->structured;
            seen |= DESCR;
        } else if (wfs_slice_is(key, "fortran_order")) {
            header->fortran_order = accept(&text, "True");
            if (!header->fortran_order && !accept(&text, "False"))
                return false;
            seen |= ORDER;
        } else if (wfs_slice_is(key, "shape") && parse_shape(&text, header)) {
            seen |= SHAPE;
        } else {
            return false;
        }
        accept(&text, ",");
    }
    return seen == (DESCR | ORDER | SHAPE);
}

bool wfs_npy_serves(wfs_dtype dtype)
{
    return codes[dtype] || wfs_dtype_widens(dtype);
}

bool wfs_npy_serves_tensor(const wfs_manifest_tensor *stored)
{
    return stored->numpy_dtype || wfs_npy_serves(stored->dtype);
}

static const char *kept_code(const wfs_manifest_tensor *stored)
{
    return stored->numpy_dtype ? stored->info.dtype : codes[stored->dtype];
}

uint64_t wfs_npy_size(const wfs_manifest_tensor *stored)
{
    return WFS_NPY_DATA_START + (kept_code(stored) ? stored->info.size : wfs_widened_size(stored));
}

static char *make_header(const wfs_manifest_tensor *stored)
{
    _Static_assert(WFS_MAX_RANK * 22 + WFS_MAX_DTYPE_NAME + 100 < WFS_NPY_DATA_START,
                   "the longest shape fits in the header");
    const size_t literal = WFS_NPY_DATA_START - strlen(WFS_NPY_MAGIC) - 4;
    const uint8_t version_and_length[] = {1, 0, literal & 0xff, (uint8_t)(literal >> 8)};
    const char *code = kept_code(stored) ? kept_code(stored) : codes[WFS_DTYPE_F32];
    bool orderless = strcmp(code + 1, "1") == 0 || code[0] == 'V' || code[0] == 'S';

    WFS_AUTO(wfs_text) text = {0};
    wfs_text_puts(&text, WFS_NPY_MAGIC);
    wfs_text_add(&text, version_and_length, sizeof(version_and_length));
    wfs_text_printf(&text, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                    orderless ? '|' : '<', code);
    for (size_t i = 0; i < stored->info.rank; i++)
        wfs_text_printf(&text, "%s%ju", i ? ", " : "", (uintmax_t)stored->info.shape[i]);
    wfs_text_puts(&text, stored->info.rank == 1 ? ",), }" : "), }");
    wfs_text_printf(&text, "%*s", (int)(WFS_NPY_DATA_START - text.length), "\n");
    return wfs_text_take(&text);
}

int wfs_npy_layout(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                   wfs_layout *layout, wfs_error *error)
{
    char *header = make_header(stored);
    if (!header)
        return wfs_fail_memory(error);
    wfs_layout_set_header(layout, header, WFS_NPY_DATA_START);
    if (kept_code(stored))
        return wfs_manifest_place(manifest, stored, 0, stored->info.size, layout, layout->length,
                                  error);
    return wfs_manifest_place_widened(manifest, stored, layout, error);
}

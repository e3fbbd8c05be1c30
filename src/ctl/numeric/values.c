#include "ctl/numeric/values.h"

#include <string.h>

#include "base/size.h"
#include "format/numpy/npy.h"

bool wfs_has_values(const wfs_manifest_tensor *stored)
{
    return wfs_npy_serves(stored->dtype);
}

void wfs_values_clear(wfs_values *values)
{
    wfs_layout_clear(&values->layout);
    free(values->bytes);
    free(values->numbers);
    free(values->remainders);
}

static bool is_wide_integer(wfs_dtype dtype)
{
    return dtype == WFS_DTYPE_I64 || dtype == WFS_DTYPE_U64;
}

/* The type that a tensor's numbers are read in. */
static wfs_dtype read_as(const wfs_manifest_tensor *stored)
{
    if (wfs_dtype_widens(stored->dtype) || stored->dtype == WFS_DTYPE_C64)
        return WFS_DTYPE_F32;
    if (stored->dtype == WFS_DTYPE_C128)
        return WFS_DTYPE_F64;
    return wfs_has_values(stored) ? stored->dtype : WFS_DTYPE_U8;
}

uint64_t wfs_values_count(const wfs_manifest_tensor *stored)
{
    return (wfs_dtype_widens(stored->dtype) ? wfs_widened_size(stored) : stored->info.size) /
           wfs_dtype_describe(read_as(stored))->block_bytes;
}

int wfs_values_open(wfs_values *values, const wfs_manifest *manifest,
                    const wfs_manifest_tensor *stored, wfs_error *error)
{
    if (!values->bytes) {
        values->bytes = calloc(WFS_VALUES_WINDOW, sizeof(double));
        values->numbers = calloc(WFS_VALUES_WINDOW, sizeof(double));
        values->remainders = calloc(WFS_VALUES_WINDOW, sizeof(double));
    }
    if (!values->bytes || !values->numbers || !values->remainders)
        return wfs_fail_memory(error);
    if (is_wide_integer(values->dtype))
        memset(values->remainders, 0, WFS_VALUES_WINDOW * sizeof(double));
    wfs_layout *layout = &values->layout;
    wfs_layout_clear(layout);
    values->done = 0;
    values->dtype = read_as(stored);
    if (wfs_dtype_widens(stored->dtype))
        WFS_TRY(wfs_manifest_place_widened(manifest, stored, layout, error));
    else
        WFS_TRY(wfs_manifest_place(manifest, stored, 0, stored->info.size, layout, 0, error));
    return wfs_layout_hold(layout, error);
}

#define CONVERT(name, type)                                                                        \
    case WFS_DTYPE_##name:                                                                         \
        for (size_t i = 0; i < values->count; i++)                                                 \
            values->numbers[i] = ((const type *)values->bytes)[i];                                 \
        break;

/* The top 53 bits are exact as a double, and so are the rest. */
#define SPLIT(name, type)                                                                          \
    case WFS_DTYPE_##name:                                                                         \
        for (size_t i = 0; i < values->count; i++) {                                               \
            type whole = ((const type *)values->bytes)[i];                                         \
            type low = (double)whole < 0x1p53 && (double)whole > -0x1p53 ? 0 : whole % 2048;       \
            values->numbers[i] = (double)(whole - low);                                            \
            values->remainders[i] = (double)low;                                                   \
        }                                                                                          \
        break;

static void convert(wfs_values *values)
{
    switch (values->dtype) {
        CONVERT(F32, float)
        CONVERT(F64, double)
        CONVERT(I8, int8_t)
        CONVERT(I16, int16_t)
        CONVERT(U16, uint16_t)
        CONVERT(I32, int32_t)
        CONVERT(U32, uint32_t)
        SPLIT(I64, int64_t)
        SPLIT(U64, uint64_t)
    default:
        CONVERT(U8, uint8_t)
    }
}

void wfs_values_seek(wfs_values *values, uint64_t first)
{
    values->done = first * wfs_dtype_describe(values->dtype)->block_bytes;
}

bool wfs_values_integer(const wfs_values *values, size_t index, wfs_text *out)
{
    if (values->dtype == WFS_DTYPE_F32 || values->dtype == WFS_DTYPE_F64)
        return false;
    if (values->dtype == WFS_DTYPE_U64)
        wfs_text_number(out, ((const uint64_t *)values->bytes)[index]);
    else
        wfs_text_printf(out, "%jd",
                        (intmax_t)values->numbers[index] + (intmax_t)values->remainders[index]);
    return true;
}

int wfs_values_next(wfs_values *values, wfs_error *error)
{
    return wfs_values_read(values, WFS_VALUES_WINDOW, error);
}

int wfs_values_read(wfs_values *values, size_t count, wfs_error *error)
{
    size_t unit = wfs_dtype_describe(values->dtype)->block_bytes;
    values->count = wfs_min((values->layout.length - values->done) / unit, count);
    WFS_TRY(wfs_read_ranges(&values->layout, values->done, values->bytes, values->count * unit,
                            NULL, error));
    values->done += values->count * unit;
    convert(values);
    return 0;
}

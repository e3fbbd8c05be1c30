#include "decode/dtype.h"

#include <errno.h>
#include <string.h>

#define DESCRIBE(name, elements, bytes) {#name, elements, bytes},
static const wfs_dtype_info dtypes[WFS_DTYPE_COUNT] = {{"", 1, 1}, WFS_DTYPES(DESCRIBE)};

const wfs_dtype_info *wfs_dtype_describe(wfs_dtype dtype)
{
    return &dtypes[dtype];
}

wfs_dtype wfs_dtype_find(const char *name, size_t length)
{
    for (wfs_dtype dtype = WFS_DTYPE_UNKNOWN + 1; length && dtype < WFS_DTYPE_COUNT; dtype++) {
        const char *known = dtypes[dtype].name;
        if (known[0] == name[0] && strlen(known) == length && memcmp(known, name, length) == 0)
            return dtype;
    }
    return WFS_DTYPE_UNKNOWN;
}

bool wfs_dtype_in_safetensors(wfs_dtype dtype)
{
    return dtype != WFS_DTYPE_UNKNOWN && dtype < WFS_DTYPE_C128;
}

bool wfs_dtype_is_complex(wfs_dtype dtype)
{
    return dtype == WFS_DTYPE_C64 || dtype == WFS_DTYPE_C128;
}

uint32_t wfs_dtype_alignment(wfs_dtype dtype)
{
    return dtypes[dtype].block_elements == 1 ? dtypes[dtype].block_bytes : 1;
}

bool wfs_shape_elements(const uint64_t *shape, size_t rank, uint64_t *elements)
{
    int64_t product = 1;
    bool empty = false;
    for (size_t i = 0; i < rank; i++) {
        empty |= shape[i] == 0;
        if (shape[i] && __builtin_mul_overflow(product, shape[i], &product))
            return false;
    }
    *elements = empty ? 0 : (uint64_t)product;
    return true;
}

void wfs_shape_strides(const uint64_t *shape, size_t rank, bool fortran_order, uint64_t *strides)
{
    uint64_t step = 1;
    for (size_t done = 0; done < rank; done++) {
        size_t i = fortran_order ? done : rank - 1 - done;
        strides[i] = step;
        step *= shape[i];
    }
}

int wfs_dtype_size(wfs_dtype dtype, const uint64_t *shape, size_t rank, uint64_t *size)
{
    const wfs_dtype_info *info = &dtypes[dtype];
    uint64_t elements;
    int64_t bytes;
    if (!wfs_shape_elements(shape, rank, &elements) ||
        __builtin_mul_overflow(elements / info->block_elements, info->block_bytes, &bytes))
        return -EOVERFLOW;
    *size = (uint64_t)bytes;
    return elements % info->block_elements ? -EINVAL : 0;
}

/* NumPy's arrays in a pickle. */
#pragma once

#include "format/pytorch/storage.h"

/* The values that an array is pickled as. */
typedef struct wfs_pickled_array {
    wfs_value shape;
    wfs_value dtype;
    wfs_value data; /* bytes, or a list if it holds objects */
    wfs_value mask; /* of a masked array: bytes, one for each element */
    wfs_value axes; /* what it is transposed by, if it is stored in neither usual order */
    bool fortran_order;
} wfs_pickled_array;

/* False if VALUE is no array. */
bool wfs_pickled_array_of(const wfs_pickle *pickle, wfs_value value, wfs_pickled_array *array);

typedef enum wfs_array_part {
    WFS_ARRAY_VALUES,
    WFS_ARRAY_MASK,
    WFS_ARRAY_AS_BF16, /* its float32 values, which were widened from that */
} wfs_array_part;

/* Gives the builder that part as a tensor, or leaves it out. SPEC holds its name. */
int wfs_pickled_array_add(const wfs_torch *torch, const wfs_pickled_array *array,
                          wfs_array_part part, wfs_tensor_spec spec, wfs_error *error);

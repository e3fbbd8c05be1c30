/* Floats as NumPy prints them: in columns of one notation, with the fewest digits that tell each
 * from its neighbours in its own type. */
#pragma once

#include "base/text.h"
#include "decode/dtype.h"

typedef struct wfs_column {
    wfs_dtype dtype; /* F16, F32 or F64 */
    bool has_plus;
    bool is_scientific;
    int left;     /* characters before the point */
    int right;    /* and after it */
    int decimals; /* in scientific notation */
    int exponent_digits;
} wfs_column;

/* For COUNT NUMBERS that lie STEP apart. */
wfs_column wfs_column_for(wfs_dtype dtype, bool has_plus, const double *numbers, size_t count,
                          size_t step);
void wfs_column_add(wfs_text *out, const wfs_column *column, double number);
/* A number alone. If IS_PART of a complex one, a whole number has no point. */
void wfs_scalar_text(wfs_text *out, wfs_dtype dtype, double number, bool is_part);

/* Tells from the names, types and shapes around a tensor how it is quantised, with scales that are
 * separate tensors. */
#pragma once

#include "format/derived/config.h"
#include "format/derived/draft.h"

/* What to make of such a tensor. Zero holds nothing. */
typedef struct wfs_plan {
    wfs_draft *draft;
    wfs_configs *configs;
    wfs_error *error;
    wfs_item *values;
    wfs_text name; /* of the result */
    uint64_t shape[WFS_MAX_RANK];
    size_t rank;
    wfs_scaling scaling;
    wfs_data operands[WFS_MAX_SCALE_OPERANDS];
    wfs_item *parts[WFS_MAX_SCALE_OPERANDS]; /* that those are made from */
    size_t count;
    wfs_text scratch;
} wfs_plan;

void wfs_plan_clear(wfs_plan *plan);

typedef struct wfs_scheme {
    const char *suffix; /* of the name of its values */
    const char *result; /* what takes the place of that */
    bool (*recognises)(wfs_plan *plan);
    /* Fails if anything is in doubt. */
    int (*make_plan)(wfs_plan *plan);
} wfs_scheme;

/* The scheme whose values ITEM holds, or NULL. Starts PLAN for it, with its name. */
const wfs_scheme *wfs_scheme_of(wfs_plan *plan, wfs_item *item);

/* For the schemes. The tensor whose name is that of the values, with SUFFIX in place of CUT; or
 * NULL. */
wfs_item *wfs_plan_sibling(wfs_plan *plan, const char *cut, const char *suffix);
/* Appends an operand: ITEM's bytes, widened from DTYPE unless that is WFS_DTYPE_UNKNOWN. */
int wfs_plan_add(wfs_plan *plan, wfs_item *item, wfs_dtype dtype);
/* The same with each matrix of ROWS by COLUMNS transposed. */
int wfs_plan_add_transposed(wfs_plan *plan, wfs_item *item, wfs_dtype dtype, uint64_t rows,
                            uint64_t columns);
int wfs_plan_config(wfs_plan *plan, json_t **config);
#define wfs_plan_doubt(plan, ...) wfs_fail((plan)->error, EIO, __VA_ARGS__)

static inline bool wfs_is_scale_dtype(wfs_dtype dtype)
{
    return dtype == WFS_DTYPE_F32 || dtype == WFS_DTYPE_F16 || dtype == WFS_DTYPE_BF16;
}

/* In floats.c, and in integers.c. */
extern const wfs_scheme wfs_scheme_fp8, wfs_scheme_fp4, wfs_scheme_packed, wfs_scheme_blocks,
    wfs_scheme_dotted_blocks;
extern const wfs_scheme wfs_scheme_mlx, wfs_scheme_qweight, wfs_scheme_other;
/* The one sibling that holds scales in the manner of FP8's, or NULL. IS_ALONE is false if several
 * might. */
wfs_item *wfs_plan_find_scales(wfs_plan *plan, bool *is_alone);

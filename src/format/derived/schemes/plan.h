/* What to make of one quantised tensor, and what a scheme has to work that out with.
 *
 * The result is made from the tensors as the edit has them. They are judged as they are stored too,
 * so that no earlier step can hide a part of the layer. */
#pragma once

#include "format/derived/schemes/layer.h"
#include "format/derived/schemes/methods.h"

/* A stored checkpoint that some of the tensors come from. */
typedef struct wfs_home {
    wfs_names names;
    wfs_config config;
    wfs_claims claims[WFS_MAX_SECTIONS]; /* of each section, if its `method` is set */
    bool has_config;
    bool has_plain_metadata;
    wfs_error config_error; /* if its code is set */
} wfs_home;

/* A marker tensor's, and the metadata's. */
#define WFS_MAX_COMFY_SECTIONS 2
/* The operands, a marker and zero points that are all 0. */
#define WFS_MAX_PARTS (WFS_MAX_SCALE_OPERANDS + 2)

/* Serves one tensor after another. The first three members are borrowed, and the rest start as
 * zero. */
typedef struct wfs_plan {
    wfs_edit_state *edit;
    const wfs_fileset *fileset; /* unless NULL, only its files may be read */
    wfs_error *error;
    wfs_names names;   /* the edit state's */
    uint64_t named_at; /* its `namings` that those are of */
    wfs_home **homes;
    size_t home_count;

    wfs_item *values;
    wfs_home *home;
    wfs_layer layer;
    wfs_layer stored; /* the same in its home */
    wfs_text name;    /* of the result */
    wfs_section comfy[WFS_MAX_COMFY_SECTIONS];
    size_t comfy_count;
    wfs_claims claims[WFS_MAX_SECTIONS + WFS_MAX_COMFY_SECTIONS]; /* that bear on it */
    size_t claim_count;

    uint64_t shape[WFS_MAX_RANK];
    size_t rank;
    wfs_scaling scaling;
    wfs_data operands[WFS_MAX_SCALE_OPERANDS]; /* none if the values have their scales in them */
    size_t count;
    wfs_item *parts[WFS_MAX_PARTS]; /* that the result takes the place of */
    size_t part_count;
    const char *spared; /* the words for other tensors that the scheme has accounted for */
} wfs_plan;

void wfs_plan_clear(wfs_plan *plan);
/* Comes before the first tensor, and after other steps have been taken. */
void wfs_plan_refresh(wfs_plan *plan);
/* Turns to ITEM, and names its result. */
int wfs_plan_start(wfs_plan *plan, wfs_item *item);
/* Fails if a search by name has run out of memory, and otherwise gives RESULT. */
int wfs_plan_checked(const wfs_plan *plan, int result);
/* Reads the home's configuration, once. */
int wfs_plan_read_config(wfs_plan *plan);

/* The edit's tensor that is known by WORD, or NULL. */
wfs_item *wfs_plan_part(const wfs_plan *plan, const char *word);
/* Appends an operand: ITEM's bytes, widened from DTYPE unless that is WFS_DTYPE_UNKNOWN. */
int wfs_plan_add(wfs_plan *plan, wfs_item *item, wfs_dtype dtype);
/* The same in another order, which RANK COUNTS and STEPS give. */
int wfs_plan_add_strided(wfs_plan *plan, wfs_item *item, wfs_dtype dtype, const uint64_t *counts,
                         const uint64_t *steps, size_t rank);
/* The same with each matrix of ROWS by COLUMNS transposed. */
int wfs_plan_add_transposed(wfs_plan *plan, wfs_item *item, wfs_dtype dtype, uint64_t rows,
                            uint64_t columns);
/* Notes that ITEM, which may be NULL, goes with the operands although it is none. */
void wfs_plan_absorb(wfs_plan *plan, wfs_item *item);

#define wfs_plan_doubt(plan, ...) wfs_fail((plan)->error, EIO, __VA_ARGS__)
int wfs_plan_misfit(const wfs_plan *plan, const wfs_item *part);
/* Sets BLOCK to the one that the settings give for a matrix of SIZE with a GRID of scales, or to
 * zeros if they give none. Fails if they contradict those. */
int wfs_plan_configured_block(const wfs_plan *plan, wfs_block size, wfs_block grid,
                              wfs_block *block);

static inline bool wfs_is_scale_dtype(wfs_dtype dtype)
{
    return dtype == WFS_DTYPE_F32 || dtype == WFS_DTYPE_F16 || dtype == WFS_DTYPE_BF16;
}

static inline bool wfs_is_fp8(wfs_dtype dtype)
{
    return dtype == WFS_DTYPE_F8_E4M3 || dtype == WFS_DTYPE_F8_E5M2 ||
           dtype == WFS_DTYPE_F8_E4M3FNUZ || dtype == WFS_DTYPE_F8_E5M2FNUZ;
}

/* The checkpoints that pack makes differences from, and that unpack restores them with. There is
 * one for each directory. */
#pragma once

#include "ctl/write/inventory.h"
#include "ctl/write/outputs.h"
#include "format/manifest.h"

/* Owns all that it points to. */
typedef struct wfs_base {
    char *below;            /* the directory, from the top, with a slash unless it is the top */
    wfs_manifest *manifest; /* NULL if it has none */
    /* The rest is for pack. */
    char *path;     /* the real one of its index, or of its first file */
    char *recorded; /* the same, as the result's WFS_BASE_FILE has it */
    bool is_used;
} wfs_base;

/* Zero is none. */
typedef struct wfs_bases {
    wfs_base **all;
    size_t count;
} wfs_bases;

void wfs_bases_clear(wfs_bases *bases);
/* Sets CHOSEN to the one that the user's NAME gives to ITEM, which is to be packed into OUT. */
int wfs_bases_choose(wfs_bases *bases, const char *name, const wfs_inventory *inventory,
                     const wfs_item *item, const char *out, wfs_base **chosen, wfs_error *error);
/* Sets BASE to that of ITEM, a difference that is open as SOURCE. */
int wfs_bases_find(wfs_bases *bases, const wfs_item *item, wfs_source *source, wfs_base **base,
                   wfs_error *error);
/* Adds the file that names a BASE that is used to its directory below OUT, and its size to SIZE. */
int wfs_base_record(const wfs_base *base, const char *out, wfs_outputs *outputs, uint64_t *size,
                    wfs_error *error);

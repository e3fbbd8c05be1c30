/* The plan of pack and unpack: what becomes of each file, settled before a byte is written.
 *
 * `files` runs parallel to the inventory's items. A wfs_copying owns all that it points to, but for
 * `out` and `base`. Set the first four members, and leave the rest zero. */
#pragma once

#include "ctl/write/bases.h"
#include "ctl/write/recovery.h"

/* What becomes of the item of the same number. */
typedef struct wfs_copied_file {
    wfs_source *source; /* NULL if it is not to be written */
    wfs_extent content;
    wfs_manifest *manifest; /* if it is to be packed, under this name and every other that it has */
    wfs_base *base;         /* that it may be packed against, or NULL */
    wfs_manifest *difference; /* if it is to be unpacked, and is one */
    bool is_converted;        /* packed or unpacked, rather than copied */
    size_t output;            /* its number among those */
    wfs_damage damage;
} wfs_copied_file;

typedef struct wfs_copying {
    bool packs;
    bool keeps_going;
    const char *out;
    const char *base; /* as the user names it, or NULL */
    wfs_bases bases;
    char *staging;
    wfs_inventory inventory;
    wfs_copied_file *files;
    size_t converted;
    size_t differences; /* that pack has made */
    size_t linked;
    size_t damaged;
    uint64_t bytes_read;
    uint64_t bytes_written;
    wfs_outputs outputs;
    wfs_jobs jobs;
} wfs_copying;

void wfs_copying_clear(wfs_copying *c);
/* Looks at all that lies below PATH, opens the files, and adds the directories to the outputs. */
int wfs_copying_plan(wfs_copying *c, const char *path, wfs_error *error);
/* For the failure in ERROR, which has to do with reading F. Under --keep-going it is noted as F's
 * damage, and is no failure. */
int wfs_copying_fault(const wfs_copying *c, wfs_copied_file *f, wfs_error *error);
/* For the copy of PATH, which has another owner and perhaps another group, and lacks its ACL. */
mode_t wfs_copying_mode(const wfs_copying *c, const char *path);
/* PATH, the item's or the end of that, as it is in the other form. The caller frees it. */
char *wfs_copying_name(const wfs_copying *c, const wfs_copied_file *f, const char *path);

/* The names under which a resident copy has been asked for. They say nothing of its bytes.
 *
 * Containers may each have another model at one path, so a name counts within its volume. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct wfs_label {
    char *name;
    uint64_t volume; /* 0 for a mount's names in its own service */
    uint64_t version;
    bool kept;       /* until it is evicted */
    bool superseded; /* the name has since been asked for with other content */
} wfs_label;

/* Zero is none. */
typedef struct wfs_labels {
    wfs_label *items;
    size_t count;
} wfs_labels;

void wfs_labels_clear(wfs_labels *labels);
/* Makes NAME a current label. False when memory runs out. */
bool wfs_labels_add(wfs_labels *labels, const char *name, uint64_t volume, uint64_t version);
void wfs_label_supersede(wfs_label *label);
void wfs_labels_supersede_all(wfs_labels *labels);
/* NULL if there is none. It lasts until the next is added. */
wfs_label *wfs_labels_find(const wfs_labels *labels, const char *name, uint64_t volume);
/* Whether a name is PATH, or lies below it. A mount's names are relative, and lie below "".
 * With VOLUME 0, those of any volume count. */
bool wfs_labels_within(const wfs_labels *labels, const char *path, uint64_t volume);
/* The first that is current, or else the first. There is at least one. */
const wfs_label *wfs_labels_chief(const wfs_labels *labels);
/* The same among those of VOLUME, or among all if that is 0. NULL if there is none. */
const wfs_label *wfs_labels_chief_in(const wfs_labels *labels, uint64_t volume);
/* Removes those of VOLUME. The last label of all stays, superseded, to name the copy. */
void wfs_labels_forget(wfs_labels *labels, uint64_t volume);
bool wfs_labels_keep(const wfs_labels *labels);

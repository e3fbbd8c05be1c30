/* What grouping.c shares with heads.c and distributed.c, which add the checkpoints whose one file
 * may name others: the secondary ones, and derivations. */
#pragma once

#include "discover/catalog.h"
#include "discover/probe.h"

typedef enum wfs_file_claim {
    WFS_UNCLAIMED,
    WFS_CLAIMED,
    WFS_CLAIMED_BY_INDEX,
} wfs_file_claim;

/* Owns `claims` and `orphans`, which only grouping.c uses. */
typedef struct wfs_grouping {
    wfs_catalog *catalog;
    const wfs_listing *listing;
    const wfs_scope *scope;
    wfs_companion_lister *list_members;
    bool failed;            /* memory ran out */
    wfs_file_claim *claims; /* for each entry of the listing */
    /* Indexes that cannot be read, or none of whose shards exist. Each waits to see whether a
     * checkpoint of its name turns up without it. */
    wfs_catalog orphans;
} wfs_grouping;

/* Each returns NULL or false when memory runs out. */
wfs_fileset *wfs_grouping_add(wfs_grouping *g, const char *name);
/* FILE is pending from here on if its content is. The caller releases PROBE. */
const wfs_content_sample *wfs_grouping_sample(wfs_grouping *g, const wfs_dirent *file,
                                              wfs_probe **probe);
/* Fills FILES with those that INDEX names, each after PREFIX, in the order of their names. POOL
 * keeps the names. */
bool wfs_grouping_look_for(wfs_grouping *g, const wfs_index *index, wfs_slice prefix,
                           wfs_pool *pool, wfs_dirent *files);
/* Adds the checkpoint NAME, of FILE and those that its SAMPLE names. FILE is their index if
 * IS_INDEX, or else the one shard, and they are its companions. */
wfs_fileset *wfs_grouping_add_head(wfs_grouping *g, const char *name, const wfs_dirent *file,
                                   const wfs_content_sample *sample, bool is_index);

/* Gives FILESET the checkpoints that INDEX has found, and the directories that they lie in. */
bool wfs_grouping_add_members(wfs_grouping *g, wfs_fileset *fileset, const wfs_index *index);

/* Adds FILE of the listing, with any files that it names, if it is such a checkpoint. One that
 * IS_NAMED by the user always is. */
bool wfs_group_secondary(wfs_grouping *g, const wfs_dirent *file, bool is_named);
/* Adds the derivation FILE, as the checkpoint NAME. */
bool wfs_group_derived(wfs_grouping *g, const wfs_dirent *file, const char *name);
/* Adds the directory's own distributed checkpoint, after the primary ones. It is primary too if
 * there are some and none is an export of it, so that they never stand for the directory. */
bool wfs_group_distributed(wfs_grouping *g);
/* What that is called. It lasts as long as LISTING. */
const char *wfs_distributed_name(const wfs_listing *listing);
/* Adds the subdirectories that are a distributed checkpoint and nothing else. */
bool wfs_group_subdirectories(wfs_grouping *g);
/* Comes last, and gives the packed checkpoints their base, if the directory names one. */
bool wfs_group_bases(wfs_grouping *g);

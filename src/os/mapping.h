/* What lies behind an address of this process, as /proc tells it. Nothing here touches the page. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct wfs_mapping {
    uint64_t start;
    uint64_t end;
    uint64_t offset; /* in the file, of `start` */
    dev_t device;    /* on btrfs and overlayfs, not what stat says */
    uint64_t inode;  /* 0 if there is no file */
    bool is_readable;
    bool is_shared;
    char path[PATH_MAX]; /* the file's present one, or its last one and " (deleted)" */
} wfs_mapping;

/* False if nothing is mapped there, or /proc does not say. */
bool wfs_mapping_find(uint64_t address, wfs_mapping *mapping);
/* Whether the file that it maps is the one that FD has open. */
bool wfs_mapping_is_of(const wfs_mapping *mapping, int fd);
/* 1 if a page among these bytes is the process's own and no file's, as one of a private mapping is
 * once it has been written; 0 if none is; a negated errno if /proc does not say. */
int wfs_has_private_pages(uint64_t address, uint64_t length);
/* Whether mincore tells the truth about FD's file of SIZE bytes. Linux does so only to those who
 * own the file or may write it. */
bool wfs_is_cache_visible(int fd, uint64_t size);

/* The unpacking kernel's launches, shared by the kernel and its caller.
 *
 * The kernel is wfs_unpack_blocks(wfs_unpack_launch), with a thread block for each job. */
#pragma once

#include <stdint.h>

#define WFS_UNPACK_NAME "wfs_unpack_blocks"
#define WFS_UNPACK_THREADS 1024
/* As many as a launch's 4 KiB of arguments hold, so that they need no copy of their own. */
#define WFS_UNPACK_JOBS 100
#define WFS_NO_DAMAGE UINT64_MAX

/* Verifies one block of a packed file, and writes a part of its original. */
typedef struct wfs_unpack_job {
    uint64_t to;
    uint64_t seed;   /* of its checksum */
    uint32_t from;   /* in the ring: a multiple of 8 */
    uint32_t size;   /* a multiple of 8 that holds a head */
    uint32_t length; /* of its original */
    uint32_t skip;
    uint32_t count;
    uint32_t zeros; /* which follow those bytes */
} wfs_unpack_job;

typedef struct wfs_unpack_launch {
    uint64_t ring;
    uint64_t damage; /* the address of the least number of a job whose block is damaged */
    uint64_t first;  /* the number of the first job here */
    wfs_unpack_job jobs[WFS_UNPACK_JOBS];
} wfs_unpack_launch;

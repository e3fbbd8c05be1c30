/* A lease of <weightfs/resident.h>: the connection, and the copy's place in this process. */
#pragma once

#include <weightfs/resident.h>

#include "backend/cuda/gpu.h"
#include "format/manifest.h"
#include "service/client/client.h"

typedef struct wfs_chunk {
    int fd;
    uint64_t size;
} wfs_chunk;

struct wfs_lease {
    wfs_answer answer; /* its socket is the lease */
    wfs_device device;
    unsigned flags;
    pid_t owner;
    wfs_gpu_block block;
    char *mapping; /* of a copy on "cpu" */
    uint64_t size; /* of the addresses */
    uint64_t mapped;

    char *note; /* this and the rest are for a published copy */
    size_t note_size;
    bool builds;
    uint64_t total;         /* as the builder has given it */
    wfs_manifest *manifest; /* whose files must not change while it builds */
    wfs_chunk *chunks;      /* on "cpu", until they are mapped for good */
    size_t chunk_count;
};

WFS_DEFINE_AUTOPTR(wfs_lease, wfs_lease_release)

/* One that holds nothing yet. FUNCTION is for the message. */
wfs_lease *wfs_lease_new(const char *function, const char *device, unsigned flags,
                         wfs_error *error);
/* Finds addresses for SIZE bytes. */
int wfs_lease_reserve(wfs_lease *lease, uint64_t size, wfs_error *error);
/* Maps SIZE bytes of FD, which stays the caller's, behind those that are mapped. Only a builder can
 * use them before wfs_lease_settle. */
int wfs_lease_extend(wfs_lease *lease, int fd, uint64_t size, wfs_error *error);
/* Makes all of it read-only, or copy-on-write, once the process's work on it has finished. */
int wfs_lease_settle(wfs_lease *lease, wfs_error *error);
/* For a finished copy. A forked child has the memory of one on "cpu", and so keeps the lease. */
void wfs_lease_share_with_children(const wfs_lease *lease);

/* Telling a remote source what an open file's readers will want next.
 *
 * One request at a time gets a fraction of a store's bandwidth, but what is fetched in vain costs
 * as much as what is read. So reads that follow one another form a sequence, and a sequence earns
 * its lead by its length. A file has several, since threads may share it. */
#pragma once

#include "layout/layout.h"

/* Zero, with the lock initialised, has seen no read. */
typedef struct wfs_sequences {
    pthread_mutex_t lock;
    struct wfs_sequence {
        uint64_t start;
        uint64_t reached;
        uint64_t bytes;     /* that were read between those two */
        uint64_t announced; /* everything before this */
    } each[16];
    size_t count;
} wfs_sequences;

/* Before each read of LAYOUT, which is held. */
void wfs_announce_ahead(wfs_sequences *sequences, const wfs_layout *layout, bool is_tensor,
                        uint64_t offset, uint64_t size);

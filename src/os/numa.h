/* Where worker threads run and where the memory that they fill lies (numa=).
 *
 * On one node every strategy does nothing. Where the system forbids a call, the work goes on
 * unplaced; wfs_numa_check finds that out once, so that the caller can warn. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef enum wfs_numa_strategy {
    WFS_NUMA_DISABLED,
    WFS_NUMA_DISTRIBUTE,
    WFS_NUMA_ISOLATE,
    WFS_NUMA_NUMACTL,
    WFS_NUMA_MIRROR,
} wfs_numa_strategy;

#define WFS_MAX_NODES 64

typedef struct wfs_numa {
    wfs_numa_strategy strategy;
    int home; /* the node of isolate */
} wfs_numa;

int wfs_numa_check(const wfs_numa *numa, wfs_error *error);
/* The node that the calling thread is running on. */
int wfs_numa_current_node(void);
/* The node of a PCI device such as "0000:3b:00.0", or FALLBACK if it has none that we may use. */
int wfs_numa_device_node(const char *bus_id, int fallback);
/* Lists the nodes whose memory this process may use, and returns how many: at least one. */
size_t wfs_numa_nodes(int nodes[WFS_MAX_NODES]);

/* Places the calling thread, which is number RANK of its group, and the pages it first touches. */
void wfs_numa_place_thread(const wfs_numa *numa, size_t rank);
/* Places the pages of a mapping that nothing has touched yet. */
void wfs_numa_place_memory(const wfs_numa *numa, void *address, size_t length);
void wfs_numa_bind_memory(int node, void *address, size_t length);

#include "os/numa.h"

#include <ctype.h>
#include <numa.h>
#include <numaif.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fork.h"

typedef unsigned long node_mask;
/* The kernel reads one bit fewer than it is told to. */
#define MASK_BITS (WFS_MAX_NODES + 1)

/* libnuma fills its table of processors on first use, without a lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
WFS_HOLD_ACROSS_FORK(&lock, (void)0)

static node_mask allowed_nodes(void)
{
    node_mask mask = 0;
    if (numa_available() < 0)
        return 0;
    for (unsigned node = 0; node < WFS_MAX_NODES; node++)
        if (numa_bitmask_isbitset(numa_all_nodes_ptr, node))
            mask |= 1UL << node;
    return mask;
}

static bool has_several(node_mask mask)
{
    return (mask & (mask - 1)) != 0;
}

static bool places(const wfs_numa *numa)
{
    /* A new thread inherits its creator's CPU mask and memory policy, which is all numactl asks. */
    return numa->strategy != WFS_NUMA_DISABLED && numa->strategy != WFS_NUMA_NUMACTL;
}

int wfs_numa_check(const wfs_numa *numa, wfs_error *error)
{
    if (!places(numa) || (get_mempolicy(NULL, NULL, 0, NULL, 0) == 0 &&
                          mbind(NULL, 0, MPOL_DEFAULT, NULL, 0, 0) == 0))
        return 0;
    if (errno == ENOSYS)
        return 0;
    return wfs_fail(
        error, errno,
        "numa= has no effect, because memory policy calls are refused (%m); a container "
        "needs CAP_SYS_NICE for them");
}

int wfs_numa_current_node(void)
{
    unsigned node = 0;
    return syscall(SYS_getcpu, NULL, &node, NULL) == 0 && node < WFS_MAX_NODES ? (int)node : 0;
}

int wfs_numa_device_node(const char *bus_id, int fallback)
{
    char text[96];
    snprintf(text, sizeof(text), "/sys/bus/pci/devices/%s/numa_node", bus_id);
    for (char *c = text; *c; c++)
        *c = (char)tolower(*c);
    FILE *file = fopen(text, "re");
    if (!file)
        return fallback;
    long node = fgets(text, sizeof(text), file) ? strtol(text, NULL, 10) : -1;
    fclose(file);
    return node >= 0 && node < WFS_MAX_NODES && allowed_nodes() >> node & 1 ? (int)node : fallback;
}

size_t wfs_numa_nodes(int nodes[WFS_MAX_NODES])
{
    node_mask mask = allowed_nodes();
    size_t count = 0;
    nodes[0] = 0;
    for (int node = 0; node < WFS_MAX_NODES; node++)
        if (mask >> node & 1)
            nodes[count++] = node;
    return count ? count : 1;
}

/* Narrows the thread's mask to NODE, unless that would leave it no processor. */
static void run_on(int node)
{
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof(set), &set) < 0)
        return;
    struct bitmask *cpus = numa_allocate_cpumask();
    pthread_mutex_lock(&lock);
    bool known = numa_node_to_cpus(node, cpus) == 0;
    pthread_mutex_unlock(&lock);
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (!numa_bitmask_isbitset(cpus, cpu))
            CPU_CLR(cpu, &set);
    numa_free_cpumask(cpus);
    if (known && CPU_COUNT(&set))
        sched_setaffinity(0, sizeof(set), &set);
}

/* The memory policy of a strategy; MPOL_DEFAULT leaves things as they are. */
static int policy_of(const wfs_numa *numa, node_mask *mask)
{
    *mask = places(numa) ? allowed_nodes() : 0;
    if (!has_several(*mask) || numa->strategy == WFS_NUMA_MIRROR)
        return MPOL_DEFAULT;
    if (numa->strategy == WFS_NUMA_DISTRIBUTE)
        return MPOL_INTERLEAVE;
    *mask = 1UL << numa->home;
    return MPOL_BIND;
}

void wfs_numa_place_thread(const wfs_numa *numa, size_t rank)
{
    int nodes[WFS_MAX_NODES];
    size_t count = places(numa) ? wfs_numa_nodes(nodes) : 1;
    if (count == 1)
        return;
    run_on(numa->strategy == WFS_NUMA_ISOLATE ? numa->home : nodes[rank % count]);
    node_mask mask;
    int policy = policy_of(numa, &mask);
    if (policy != MPOL_DEFAULT)
        set_mempolicy(policy, &mask, MASK_BITS);
}

void wfs_numa_place_memory(const wfs_numa *numa, void *address, size_t length)
{
    node_mask mask;
    int policy = policy_of(numa, &mask);
    if (policy != MPOL_DEFAULT)
        mbind(address, length, policy, &mask, MASK_BITS, 0);
}

void wfs_numa_bind_memory(int node, void *address, size_t length)
{
    node_mask mask = 1UL << node;
    mbind(address, length, MPOL_BIND, &mask, MASK_BITS, 0);
}

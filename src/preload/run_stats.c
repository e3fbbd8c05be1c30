#include "preload/run_stats.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/hash.h"
#include "lib/pointer.h"

/* NAME may be NULL. */
static wfs_run_stats *map_stats(const char *name)
{
    const char *path = name ? strchr(name, '/') : NULL;
    WFS_AUTOCLOSE int fd = path ? open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK) : -1;
    char found[WFS_RUN_STATS_NAME_SIZE];
    if (fd < 0 || pread(fd, found, sizeof(found), 0) != sizeof(found) ||
        strncmp(found, name, sizeof(found)) != 0)
        return NULL;
    void *stats = mmap(NULL, sizeof(wfs_run_stats), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return stats == MAP_FAILED ? NULL : stats;
}

/* Threads that come first together each map it, which does no harm. */
static wfs_run_stats *our_stats(void)
{
    static _Atomic(wfs_run_stats *) stats;
    static atomic_bool has_looked;
    if (!has_looked) {
        stats = map_stats(getenv(WFS_RUN_STATS_VARIABLE));
        has_looked = true;
    }
    return stats;
}

bool wfs_run_stats_is_open(void)
{
    return our_stats() != NULL;
}

static wfs_count *count_for(wfs_run_stats *stats, const char *reason)
{
    uint64_t key = wfs_hash_string(0, reason) | 1;
    struct wfs_left *row = stats->left;
    for (; row < &stats->left[WFS_RUN_STATS_REASONS - 1] && row->key != key; row++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&row->key, &found, key))
            snprintf(row->reason, sizeof(row->reason), "%.*s", (int)sizeof(row->reason) - 1,
                     reason);
        if (!found || found == key)
            break;
    }
    return &row->count;
}

void wfs_run_stats_record(uint64_t length, const char *reason)
{
    wfs_run_stats *stats = our_stats();
    if (!stats)
        return;
    if (length >= WFS_MIN_POINTER_COPY && !stats->first_copy)
        stats->first_copy = wfs_now();
    wfs_count *count = reason ? count_for(stats, reason) : &stats->accelerated;
    count->bytes += length;
    count->copies++;
}

void wfs_run_stats_advance(wfs_run_stats *stats, wfs_run_stats_stage stage)
{
    uint32_t before = stage - 1;
    atomic_compare_exchange_strong(&stats->stage, &before, stage);
    syscall(SYS_futex, &stats->stage, FUTEX_WAKE, INT_MAX);
}

bool wfs_run_stats_wait(wfs_run_stats *stats, wfs_run_stats_stage stage)
{
    syscall(SYS_futex, &stats->stage, FUTEX_WAIT, stage, &(struct timespec){.tv_sec = 1});
    return stats->stage != stage;
}

void wfs_run_stats_end(const char *name)
{
    wfs_run_stats *stats = map_stats(name);
    if (!stats)
        return;
    wfs_run_stats_advance(stats, WFS_RUN_STATS_ENDED);
    /* Another thread's wake-up ends one wait early. */
    if (!wfs_run_stats_wait(stats, WFS_RUN_STATS_ENDED))
        wfs_run_stats_wait(stats, WFS_RUN_STATS_ENDED);
}

#include "preload/tally.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/cleanup.h"
#include "base/hash.h"

/* NAME may be NULL. */
static wfs_tally *map_tally(const char *name)
{
    const char *path = name ? strchr(name, '/') : NULL;
    WFS_AUTOCLOSE int fd = path ? open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK) : -1;
    char found[WFS_TALLY_NAME_SIZE];
    if (fd < 0 || pread(fd, found, sizeof(found), 0) != sizeof(found) ||
        strncmp(found, name, sizeof(found)) != 0)
        return NULL;
    void *tally = mmap(NULL, sizeof(wfs_tally), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return tally == MAP_FAILED ? NULL : tally;
}

/* Threads that come first together each map it, which does no harm. */
static wfs_tally *our_tally(void)
{
    static _Atomic(wfs_tally *) tally;
    static atomic_bool has_looked;
    if (!has_looked) {
        tally = map_tally(getenv(WFS_TALLY_VARIABLE));
        has_looked = true;
    }
    return tally;
}

bool wfs_tally_is_open(void)
{
    return our_tally() != NULL;
}

static wfs_count *count_for(wfs_tally *tally, const char *reason)
{
    uint64_t key = wfs_hash_string(0, reason) | 1;
    struct wfs_left *row = tally->left;
    for (; row < &tally->left[WFS_TALLY_REASONS - 1] && row->key != key; row++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&row->key, &found, key))
            snprintf(row->reason, sizeof(row->reason), "%.*s", (int)sizeof(row->reason) - 1,
                     reason);
        if (!found || found == key)
            break;
    }
    return &row->count;
}

void wfs_tally_record(uint64_t length, const char *reason)
{
    wfs_tally *tally = our_tally();
    if (!tally)
        return;
    wfs_count *count = reason ? count_for(tally, reason) : &tally->carried;
    count->bytes += length;
    count->copies++;
}

void wfs_tally_advance(wfs_tally *tally, wfs_tally_stage stage)
{
    uint32_t before = stage - 1;
    atomic_compare_exchange_strong(&tally->stage, &before, stage);
    syscall(SYS_futex, &tally->stage, FUTEX_WAKE, INT_MAX);
}

bool wfs_tally_wait(wfs_tally *tally, wfs_tally_stage stage)
{
    syscall(SYS_futex, &tally->stage, FUTEX_WAIT, stage, &(struct timespec){.tv_sec = 1});
    return tally->stage != stage;
}

void wfs_tally_end(const char *name)
{
    wfs_tally *tally = map_tally(name);
    if (!tally)
        return;
    wfs_tally_advance(tally, WFS_TALLY_ENDED);
    /* Another thread's wake-up ends one wait early. */
    if (!wfs_tally_wait(tally, WFS_TALLY_ENDED))
        wfs_tally_wait(tally, WFS_TALLY_ENDED);
}

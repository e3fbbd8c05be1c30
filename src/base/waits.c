#include "base/waits.h"

#include <sys/resource.h>

#include "base/clock.h"
#include "base/error.h"

static _Thread_local wfs_waits *account;

wfs_waits *wfs_waits_set(wfs_waits *waits)
{
    wfs_waits *outer = account;
    account = waits;
    return outer;
}

void wfs_waits_restore(wfs_waits *const *outer)
{
    account = *outer;
}

static double off_processor(void)
{
    return wfs_now() - wfs_clock(CLOCK_THREAD_CPUTIME_ID);
}

static long count_sleeps(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

wfs_wait wfs_wait_begin(wfs_wait_kind kind)
{
    if (!account)
        return (wfs_wait){0};
    return (wfs_wait){wfs_waits_set(NULL), kind, off_processor(), count_sleeps()};
}

void wfs_wait_end(const wfs_wait *wait)
{
    if (!wait->account)
        return;
    account = wait->account;
    double seconds = off_processor() - wait->off_processor;
    /* A thread that never slept has only waited for a processor. */
    if (seconds > 0 && count_sleeps() != wait->sleeps)
        account->microseconds[wait->kind] += (uint64_t)(seconds * 1e6);
}

void wfs_waits_log(const wfs_waits *waits, size_t readers)
{
    double scale = readers ? 1e-6 / (double)readers : 0;
    wfs_log("  waited %.3f s for the network and %.3f s for the disk; readers: %zu",
            (double)waits->microseconds[WFS_WAIT_NETWORK] * scale,
            (double)waits->microseconds[WFS_WAIT_DISK] * scale, readers);
}

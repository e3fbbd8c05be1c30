#include "backend/admission.h"

#include "core/size.h"

static bool counts_on(const wfs_copy *copy, const wfs_device *device)
{
    return !copy->error.code && wfs_device_equal(&copy->device, device);
}

struct wfs_ioc_memory wfs_residents_memory(const wfs_residents *table, const wfs_device *device,
                                           const wfs_memory *memory)
{
    const wfs_ledger *ledger = table->devices->ledger;
    if (device->type == WFS_DEVICE_CPU)
        return (struct wfs_ioc_memory){ledger->limit, ledger->active,
                                       wfs_ledger_sum(ledger->mapped), wfs_ledger_headroom(ledger)};
    struct wfs_ioc_memory use = {.limit =
                                     wfs_min(table->devices->settings.gpu_limit, memory->total)};
    uint64_t promised = 0; /* admitted, but not yet missing from the device's free memory */
    for (const wfs_copy *copy = table->copies; copy; copy = copy->next) {
        if (!counts_on(copy, device))
            continue;
        use.active += wfs_copy_bytes(copy);
        promised += copy->loading && !copy->loaded ? wfs_copy_bytes(copy) : 0;
    }
    use.headroom = wfs_min(wfs_less(use.limit, use.active), wfs_less(memory->free, promised));
    return use;
}

void wfs_describe_holders(wfs_text *out, const wfs_copy *copy)
{
    wfs_text_printf(out, "%s (%s) is", copy->name, WFS_SIZE(wfs_copy_bytes(copy)));
    const char *before = " held by pid ";
    for (const wfs_hold *hold = copy->holds; hold; hold = hold->next) {
        if (hold->firm) {
            wfs_text_printf(out, "%s%d", before, hold->pid);
            before = ", ";
        }
    }
    if (*before != ',')
        wfs_text_puts(out, copy->kept      ? " kept by `weightfsctl load`"
                           : copy->loading ? " being loaded"
                                           : " being attached");
}

static int refuse(const wfs_residents *table, const wfs_copy *copy, uint64_t headroom,
                  uint64_t evictable, wfs_error *error)
{
    WFS_AUTO(wfs_text) holders = {0};
    for (const wfs_copy *other = table->copies; other; other = other->next) {
        if (counts_on(other, &copy->device) && !wfs_copy_is_idle(other)) {
            wfs_text_puts(&holders, "; ");
            wfs_describe_holders(&holders, other);
        }
    }
    uint64_t needed = wfs_copy_bytes(copy);
    return wfs_fail(
        error, ENOMEM,
        "%s does not fit on %s: it needs %ju bytes (%s), the headroom is %ju bytes (%s) "
        "under %s, and %s more could be evicted%s",
        copy->name, wfs_device_name(&copy->device).text, (uintmax_t)needed, WFS_SIZE(needed),
        (uintmax_t)headroom, WFS_SIZE(headroom),
        copy->device.type == WFS_DEVICE_CPU ? "host_limit=" : "gpu_limit= and the free memory",
        WFS_SIZE(evictable), holders.data ? holders.data : "; nothing is held");
}

static wfs_copy *least_recent(const wfs_residents *table, const wfs_device *device, uint64_t *sum)
{
    wfs_copy *oldest = NULL;
    *sum = 0;
    for (wfs_copy *copy = table->copies; copy; copy = copy->next) {
        if (!counts_on(copy, device) || !wfs_copy_is_idle(copy))
            continue;
        *sum += wfs_copy_bytes(copy);
        if (!oldest || copy->idle_since < oldest->idle_since)
            oldest = copy;
    }
    return oldest;
}

int wfs_admit(wfs_residents *table, const wfs_copy *copy, const wfs_memory *memory, bool may_unpin,
              wfs_error *error)
{
    struct wfs_ioc_memory use = wfs_residents_memory(table, &copy->device, memory);
    uint64_t needed = wfs_copy_bytes(copy);
    uint64_t evictable;
    wfs_copy *victim = least_recent(table, &copy->device, &evictable);
    if (needed > use.headroom + evictable) {
        bool pins_decide = needed <= use.headroom + evictable + use.mapped;
        return may_unpin && pins_decide ? -EAGAIN
                                        : refuse(table, copy, use.headroom, evictable, error);
    }
    while (victim && use.headroom < needed) {
        use.headroom += wfs_copy_bytes(victim);
        wfs_copy_drop(victim);
        victim = least_recent(table, &copy->device, &evictable);
    }
    /* A worker may have pinned more meanwhile; it finds the ledger full and pins no further. */
    if (copy->device.type == WFS_DEVICE_CPU)
        table->devices->ledger->active += needed;
    return 0;
}

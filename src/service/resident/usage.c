#include "service/resident/usage.h"

#include "base/size.h"

bool wfs_resident_is_on(const wfs_resident *copy, const wfs_device *device)
{
    return copy->state != WFS_RESIDENT_ENDED && wfs_device_equal(&copy->device, device);
}

wfs_resident *wfs_longest_idle(const wfs_residents *table, const wfs_device *device,
                               bool only_files)
{
    wfs_resident *oldest = NULL;
    for (wfs_resident *copy = table->copies; copy; copy = copy->next) {
        if ((device && !wfs_resident_is_on(copy, device)) || (only_files && !copy->as_file))
            continue;
        if (wfs_resident_is_idle(copy) && (!oldest || copy->idle_since < oldest->idle_since))
            oldest = copy;
    }
    return oldest;
}

struct wfs_ioc_memory wfs_usage_of(const wfs_residents *table, const wfs_device *device,
                                   const wfs_memory *memory)
{
    const wfs_host_budget *budget = table->devices->host_budget;
    if (device->type == WFS_DEVICE_CPU)
        return (struct wfs_ioc_memory){budget->limit, budget->active,
                                       wfs_host_budget_sum(budget->mapped),
                                       wfs_host_budget_headroom(budget)};
    struct wfs_ioc_memory use = {.limit =
                                     wfs_min(table->devices->settings.gpu_limit, memory->total)};
    uint64_t promised = 0; /* admitted, but not yet missing from the device's free memory */
    for (const wfs_resident *copy = table->copies; copy; copy = copy->next) {
        if (!wfs_resident_is_on(copy, device))
            continue;
        use.active += wfs_resident_bytes(copy);
        promised +=
            copy->state == WFS_RESIDENT_LOADING && !copy->loaded ? wfs_resident_bytes(copy) : 0;
    }
    use.headroom = wfs_min(wfs_sub_sat(use.limit, use.active), wfs_sub_sat(memory->free, promised));
    return use;
}

void wfs_usage_holders(wfs_text *out, const wfs_resident *copy)
{
    wfs_text_printf(out, "%s (%s) is", wfs_resident_name(copy), WFS_SIZE(wfs_resident_bytes(copy)));
    const char *before = " held by pid ";
    for (const wfs_lease_record *lease = copy->leases; lease; lease = lease->next) {
        if (lease->is_active) {
            wfs_text_printf(out, "%s%d", before, lease->pid);
            before = ", ";
        }
    }
    if (*before == ',')
        return;
    if (wfs_labels_keep(&copy->labels))
        wfs_text_puts(out, " kept by `weightfsctl load`");
    else
        wfs_text_puts(out,
                      copy->state == WFS_RESIDENT_LOADING ? " being loaded" : " being attached");
}

int wfs_usage_refuse(const wfs_resident *copy, uint64_t needed, uint64_t headroom, wfs_error *error)
{
    WFS_AUTO(wfs_text) holders = {0};
    uint64_t evictable = 0;
    for (const wfs_resident *other = copy->table->copies; other; other = other->next) {
        if (other == copy || !wfs_resident_is_on(other, &copy->device))
            continue;
        if (wfs_resident_is_idle(other)) {
            evictable += wfs_resident_bytes(other);
        } else {
            wfs_text_puts(&holders, "; ");
            wfs_usage_holders(&holders, other);
        }
    }
    return wfs_fail(
        error, ENOMEM,
        "%s does not fit on %s: it needs %ju bytes (%s), the headroom is %ju bytes (%s) "
        "under %s, and %s more could be evicted%s",
        wfs_resident_name(copy), wfs_device_name(&copy->device).text, (uintmax_t)needed,
        WFS_SIZE(needed), (uintmax_t)headroom, WFS_SIZE(headroom),
        copy->device.type == WFS_DEVICE_CPU ? "host_limit=" : "gpu_limit= and the free memory",
        WFS_SIZE(evictable), holders.data ? holders.data : "; nothing is held");
}

#include "service/resident/resident.h"

#include <assert.h>

#include "base/clock.h"
#include "base/log.h"

bool wfs_resident_can_be_found(const wfs_resident *copy)
{
    return copy->state == WFS_RESIDENT_LOADING || copy->state == WFS_RESIDENT_READY;
}

void wfs_resident_free(wfs_resident *copy)
{
    wfs_transfer_clear(&copy->transfer);
    wfs_identity_clear(&copy->identity);
    wfs_labels_clear(&copy->labels);
    free(copy->key);
    free(copy->origin);
    free(copy->chunks);
    free(copy);
}

void wfs_resident_count(const wfs_resident *copy, const wfs_counters *added)
{
    wfs_counters_add(&copy->table->counters, added);
    for (const wfs_known_mount *mount = copy->table->mounts; mount; mount = mount->next)
        if (wfs_labels_chief_in(&copy->labels, mount->volume))
            wfs_counters_add(mount->counters, added);
}

/* Gives back the copy's memory. */
static void discharge(wfs_resident *copy)
{
    for (size_t i = 0; i < copy->replicas; i++)
        wfs_cleanup_close(&copy->fds[i]);
    while (copy->chunk_count)
        close(copy->chunks[--copy->chunk_count]);
    if (copy->device.type == WFS_DEVICE_CPU)
        copy->table->devices->host_budget->active -= wfs_resident_bytes(copy);
}

/* Preloading makes a copy of each tensor that is opened, which is too many for most logs. */
static bool is_logged(const wfs_resident *copy)
{
    return !copy->as_file || copy->table->devices->settings.verbose;
}

void wfs_resident_set_ready(wfs_resident *copy)
{
    assert(copy->state == WFS_RESIDENT_LOADING);
    copy->state = WFS_RESIDENT_READY;
    copy->loaded = copy->total;
    copy->load_seconds = wfs_now() - copy->began;
    wfs_resident_count(copy,
                       &(wfs_counters){.loads = 1,
                                       .loaded_bytes = copy->total,
                                       .load_microseconds = (uint64_t)(copy->load_seconds * 1e6)});
    if (is_logged(copy))
        wfs_log_event("loaded %s onto %s in %.3f s: %s, %s", WFS_SIZE(wfs_resident_bytes(copy)),
                      wfs_device_name(&copy->device).text, copy->load_seconds,
                      wfs_resident_name(copy), copy->origin);
    pthread_cond_broadcast(&copy->table->changed);
}

void wfs_resident_set_ended(wfs_resident *copy)
{
    assert(copy->state == WFS_RESIDENT_LOADING || copy->state == WFS_RESIDENT_STOPPING);
    /* Any request that waits for the loader logs the failure as its own. */
    bool is_stopped = copy->state == WFS_RESIDENT_STOPPING;
    if (is_logged(copy) && (is_stopped || copy->key || copy->waiters == 1))
        wfs_log_failure("gave up loading %s onto %s after %.3f s: %s, %s: %s",
                        WFS_SIZE(copy->total), wfs_device_name(&copy->device).text,
                        wfs_now() - copy->began, wfs_resident_name(copy), copy->origin,
                        is_stopped ? "it was evicted" : copy->error.message);
    copy->state = WFS_RESIDENT_ENDED;
    discharge(copy);
    pthread_cond_broadcast(&copy->table->changed);
}

void wfs_resident_drop(wfs_resident *copy, const char *reason)
{
    wfs_resident **link = &copy->table->copies;
    while (*link != copy)
        link = &(*link)->next;
    *link = copy->next;
    for (wfs_lease_record *lease = copy->leases; lease; lease = lease->next)
        lease->copy = NULL;
    if (copy->state == WFS_RESIDENT_READY) {
        wfs_resident_count(copy, &(wfs_counters){.evictions = 1});
        if (is_logged(copy))
            wfs_log_event("evicted %s from %s after %.0f s there: %s: %s",
                          WFS_SIZE(wfs_resident_bytes(copy)), wfs_device_name(&copy->device).text,
                          wfs_now() - copy->began - copy->load_seconds, wfs_resident_name(copy),
                          reason);
        discharge(copy);
    }
    wfs_resident_free(copy);
}

uint64_t wfs_resident_evict(wfs_resident *copy, const char *reason, double deadline)
{
    uint64_t bytes = wfs_resident_bytes(copy);
    if (copy->state == WFS_RESIDENT_READY) {
        wfs_resident_drop(copy, reason);
        return bytes;
    }
    copy->state = WFS_RESIDENT_STOPPING;
    copy->waiters++;
    while (copy->state == WFS_RESIDENT_STOPPING && wfs_now() < deadline)
        wfs_wait_until(&copy->table->changed, &copy->table->lock, deadline);
    if (copy->state == WFS_RESIDENT_STOPPING)
        bytes = 0;
    wfs_resident_stop_waiting(copy);
    return bytes;
}

void wfs_resident_stop_waiting(wfs_resident *copy)
{
    copy->idle_since = wfs_now();
    if (--copy->waiters == 0 && copy->state == WFS_RESIDENT_ENDED)
        wfs_resident_drop(copy, NULL);
}

bool wfs_resident_is_obsolete(const wfs_resident *copy)
{
    return wfs_resident_is_idle(copy) && wfs_labels_chief(&copy->labels)->superseded;
}

#include "service/resident/resident.h"

#include <assert.h>

#include "base/clock.h"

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
    free(copy->chunks);
    free(copy);
}

void wfs_resident_discharge(wfs_resident *copy)
{
    for (size_t i = 0; i < copy->replicas; i++)
        wfs_cleanup_close(&copy->fds[i]);
    while (copy->chunk_count)
        close(copy->chunks[--copy->chunk_count]);
    if (copy->device.type == WFS_DEVICE_CPU)
        copy->table->devices->host_budget->active -= wfs_resident_bytes(copy);
}

void wfs_resident_set_ready(wfs_resident *copy)
{
    assert(copy->state == WFS_RESIDENT_LOADING);
    copy->state = WFS_RESIDENT_READY;
    copy->loaded = copy->total;
    copy->table->loads++;
    wfs_mounts_count(copy->table->mounts, &copy->labels, &(wfs_mount_counters){.loads = 1});
    pthread_cond_broadcast(&copy->table->changed);
}

void wfs_resident_set_ended(wfs_resident *copy)
{
    assert(copy->state == WFS_RESIDENT_LOADING || copy->state == WFS_RESIDENT_STOPPING);
    copy->state = WFS_RESIDENT_ENDED;
    wfs_resident_discharge(copy);
    pthread_cond_broadcast(&copy->table->changed);
}

void wfs_resident_drop(wfs_resident *copy)
{
    wfs_resident **link = &copy->table->copies;
    while (*link != copy)
        link = &(*link)->next;
    *link = copy->next;
    for (wfs_lease_record *lease = copy->leases; lease; lease = lease->next)
        lease->copy = NULL;
    if (copy->state == WFS_RESIDENT_READY) {
        copy->table->evictions++;
        wfs_mounts_count(copy->table->mounts, &copy->labels, &(wfs_mount_counters){.evictions = 1});
        wfs_resident_discharge(copy);
    }
    wfs_resident_free(copy);
}

void wfs_resident_stop_waiting(wfs_resident *copy)
{
    copy->idle_since = wfs_now();
    if (--copy->waiters == 0 && copy->state == WFS_RESIDENT_ENDED)
        wfs_resident_drop(copy);
}

bool wfs_resident_is_obsolete(const wfs_resident *copy)
{
    return wfs_resident_is_idle(copy) && wfs_labels_chief(&copy->labels)->superseded;
}

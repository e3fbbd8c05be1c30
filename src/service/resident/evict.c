/* Dropping resident copies: on request, for idleness, for room, and at the end. */
#include "base/clock.h"
#include "base/size.h"
#include "service/resident/table.h"
#include "service/resident/usage.h"

/* Seconds between two looks at the free memory of the GPUs, and for which one waits for a worker.
 */
#define LOOK_PERIOD 1.0
#define MAX_LOOK 2.0
/* A GPU is running low when less than this part is free of what the copies leave to others. A part
 * of its whole memory would not let a copy stay that nearly fills it. */
#define LOW_SHARE 8
/* Seconds for which a copy stays idle all the same, unless the free memory falls. A process that
 * ends loses its lease before its own memory, and its successor should find the copy. */
#define GRACE 15.0

/* A token alone does not count: its owner may have been killed, and can attach again if not. */
static bool is_in_use(const wfs_resident *copy)
{
    for (const wfs_lease_record *lease = copy->leases; lease; lease = lease->next)
        if (lease->is_active)
            return true;
    return copy->waiters > (copy->state == WFS_RESIDENT_LOADING);
}

static bool matches(const wfs_resident *copy, const wfs_eviction *e, const wfs_identity *identity)
{
    if (!wfs_resident_can_be_found(copy) ||
        (e->device.type != WFS_DEVICE_ANY && !wfs_device_equal(&copy->device, &e->device)))
        return false;
    if (!e->name)
        return !wfs_is_mount_volume(e->volume) || wfs_labels_chief_in(&copy->labels, e->volume);
    if (copy->as_file)
        return false;
    if (!e->layout)
        return wfs_labels_within(&copy->labels, e->name, e->volume);
    return wfs_labels_find(&copy->labels, e->name, e->volume) ||
           wfs_identity_equal(&copy->identity, identity) ||
           wfs_identity_is_outdated(&copy->identity, identity);
}

/* Whether a copy that is meant, and that nobody uses, stays for being kept. Evicting all of a mount
 * takes only the mount's names from one that is kept under another. */
static bool spare(wfs_resident *copy, const wfs_eviction *e)
{
    if (e->spare_kept)
        return wfs_labels_keep(&copy->labels);
    if (e->name || !wfs_is_mount_volume(e->volume))
        return false;
    for (size_t i = 0; i < copy->labels.count; i++) {
        const wfs_label *label = &copy->labels.items[i];
        if (label->kept && label->volume != e->volume) {
            wfs_labels_forget(&copy->labels, e->volume);
            return true;
        }
    }
    return false;
}

static int refuse_eviction(wfs_resident *copy, bool spare_kept, wfs_error *error)
{
    /* What `weightfsctl load` asked for ends here, so the copy expires after its holders. */
    for (size_t i = 0; i < copy->labels.count; i++)
        copy->labels.items[i].kept &= spare_kept;
    WFS_AUTO(wfs_text) holders = {0};
    wfs_usage_holders(&holders, copy);
    return wfs_fail(error, EBUSY, "%s, so it stays on %s",
                    holders.data ? holders.data : wfs_resident_name(copy),
                    wfs_device_name(&copy->device).text);
}

int wfs_residents_evict(wfs_residents *table, const wfs_eviction *eviction, uint64_t *freed,
                        wfs_error *error)
{
    WFS_AUTO(wfs_identity) identity = {0};
    *freed = 0;
    if (eviction->layout)
        WFS_TRY(wfs_identity_of(&identity, eviction->layout, NULL, error));
    WFS_LOCK(&table->lock);
    bool is_known = !eviction->name || eviction->layout;
    double deadline = wfs_now() + WFS_MAX_STOPPING;
    for (wfs_resident *copy = table->copies; copy;) {
        bool is_meant = matches(copy, eviction, &identity);
        is_known |= is_meant;
        if (is_meant && !is_in_use(copy) && !spare(copy, eviction)) {
            *freed += wfs_resident_evict(copy, eviction->reason, deadline);
            copy = table->copies;
        } else {
            copy = copy->next;
        }
    }
    if (!is_known)
        return wfs_fail(error, ENOENT, "%s: no resident copy has that name", eviction->name);
    int result = 0;
    for (wfs_resident *copy = table->copies; eviction->name && copy; copy = copy->next)
        if (matches(copy, eviction, &identity) && is_in_use(copy))
            result = refuse_eviction(copy, eviction->spare_kept, error);
    return result;
}

int wfs_residents_add_mount(wfs_residents *table, uint64_t volume, int *fd, wfs_error *error)
{
    WFS_LOCK(&table->lock);
    return wfs_mounts_add(&table->mounts, volume, fd, error);
}

/* Every label is looked at each time, since a request may add one after its mount has ended. */
void wfs_residents_forget_ended_mounts(wfs_residents *table)
{
    WFS_LOCK(&table->lock);
    wfs_mounts_remove_ended(&table->mounts);
    for (wfs_resident *copy = table->copies, *next; copy; copy = next) {
        next = copy->next;
        bool has_lost_names = false;
        for (size_t i = copy->labels.count; i > 0; i = wfs_min(i - 1, copy->labels.count)) {
            uint64_t volume = copy->labels.items[i - 1].volume;
            if (wfs_is_mount_volume(volume) && !wfs_mounts_have(table->mounts, volume)) {
                wfs_labels_forget(&copy->labels, volume);
                has_lost_names = true;
            }
        }
        if (has_lost_names && wfs_resident_is_obsolete(copy))
            wfs_resident_drop(copy, "its mount has ended");
    }
}

bool wfs_residents_are_none(wfs_residents *table)
{
    WFS_LOCK(&table->lock);
    return !table->copies;
}

bool wfs_residents_are_idle(wfs_residents *table)
{
    WFS_LOCK(&table->lock);
    for (const wfs_resident *copy = table->copies; copy; copy = copy->next)
        if (!wfs_resident_is_idle(copy))
            return false;
    return true;
}

static void drop_expired(wfs_residents *table)
{
    WFS_LOCK(&table->lock);
    for (wfs_resident *copy = table->copies, *next; copy; copy = next) {
        next = copy->next;
        if (wfs_resident_is_obsolete(copy))
            wfs_resident_drop(copy, "it has lost its names and its last holder");
        else if (wfs_resident_is_idle(copy) &&
                 wfs_now() - copy->idle_since >= table->devices->settings.keep)
            wfs_resident_drop(copy, "it was idle for the time of keep=");
    }
}

static int is_late(void *deadline, uint64_t done, uint64_t total)
{
    return wfs_now() > *(double *)deadline;
}

/* Other programs cannot ask for the memory of an idle copy, so it goes before they run out. */
static void give_way(wfs_residents *table, size_t index)
{
    const wfs_known_gpu *gpu = &table->devices->gpus[index];
    uint64_t was_free = table->free_when_looked[index];
    table->free_when_looked[index] = 0;
    WFS_LOCK(&table->lock);
    if (!wfs_longest_idle(table, &gpu->device, false))
        return;
    wfs_memory memory;
    double deadline = wfs_now() + MAX_LOOK;
    uint64_t evictions = table->counters.evictions;
    wfs_error error;
    pthread_mutex_unlock(&table->lock);
    int result = gpu->backend->memory(gpu->backend, &memory,
                                      &(wfs_progress_hook){is_late, &deadline}, &error);
    pthread_mutex_lock(&table->lock);
    if (result < 0 || evictions != table->counters.evictions)
        return;
    uint64_t left = wfs_sub_sat(memory.total, wfs_usage_of(table, &gpu->device, &memory).active);
    table->free_when_looked[index] = memory.free;
    double least_idle = memory.free < was_free ? 0 : GRACE;
    while (memory.free < left / LOW_SHARE) {
        wfs_resident *copy = wfs_longest_idle(table, &gpu->device, false);
        if (!copy || wfs_now() - copy->idle_since < least_idle)
            return;
        memory.free += wfs_resident_bytes(copy);
        left += wfs_resident_bytes(copy);
        wfs_resident_drop(copy, "it was idle, and the GPU's free memory ran low");
    }
}

void wfs_residents_expire(wfs_residents *table)
{
    wfs_devices *devices = table->devices;
    wfs_devices_expire(devices);
    wfs_residents_forget_ended_mounts(table);
    drop_expired(table);
    if (wfs_now() - table->looked < LOOK_PERIOD)
        return;
    for (size_t i = 0; i < devices->gpu_count; i++)
        if (devices->gpus[i].has_answered)
            give_way(table, i);
    table->looked = wfs_now();
}

void wfs_residents_clear(wfs_residents *table)
{
    if (!table->devices)
        return;
    uint64_t freed;
    wfs_residents_evict(table, &(wfs_eviction){.reason = "the service is ending"}, &freed, NULL);
    WFS_LOCK(&table->lock);
    while (table->copies)
        pthread_cond_wait(&table->changed, &table->lock);
    wfs_mounts_clear(&table->mounts);
}

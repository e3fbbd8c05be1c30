#include "service/resident/reservation.h"

#include <dirent.h>
#include <sys/resource.h>

#include "base/size.h"
#include "service/resident/admission.h"
#include "service/resident/usage.h"

/* Copies that stand for files. Each keeps a descriptor, and the table is searched from end to end.
 * This is several times the tensors of any dense model. */
#define MAX_FILES 4096
/* The rest of the descriptors are left for sources. */
#define DESCRIPTOR_SHARE 4
/* For a connection, a copy's own, a new worker, and the requests that come meanwhile. */
#define SPARE_DESCRIPTORS 16

void wfs_reservation_unpin(wfs_devices *devices, const wfs_progress_hook *progress)
{
    for (size_t i = 0; i < devices->gpu_count; i++)
        if (devices->gpus[i].has_answered)
            devices->gpus[i].backend->unpin(devices->gpus[i].backend, progress);
}

/* Keeps the count of files within bounds, by dropping the one that has been idle for longest. */
static bool admit_file(wfs_residents *table)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    size_t count = 0;
    for (const wfs_resident *copy = table->copies; copy; copy = copy->next)
        count += copy->as_file && copy->size;
    if (count < wfs_min(MAX_FILES, files.rlim_cur / DESCRIPTOR_SHARE))
        return true;
    wfs_resident *oldest = wfs_longest_idle(table, NULL, true);
    if (oldest)
        wfs_resident_drop(oldest, "too many tensors are preloaded");
    return oldest != NULL;
}

static uint64_t count_free_descriptors(void)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    DIR *open_files = opendir("/proc/self/fd");
    if (!open_files)
        return errno == EMFILE ? 0 : files.rlim_cur;
    uint64_t count = 0;
    while (readdir(open_files))
        count++;
    closedir(open_files);
    return wfs_sub_sat(files.rlim_cur, count);
}

static uint64_t descriptors_of(const wfs_resident *copy)
{
    return copy->replicas + copy->chunk_count;
}

void wfs_reserve_descriptors(wfs_residents *table, uint64_t count)
{
    uint64_t room = count_free_descriptors();
    if (wfs_sub_sat(room, SPARE_DESCRIPTORS) > count)
        return;
    WFS_LOCK(&table->lock);
    uint64_t idle = 0;
    for (const wfs_resident *copy = table->copies; copy; copy = copy->next)
        idle += wfs_resident_is_idle(copy) ? descriptors_of(copy) : 0;
    if (room + idle < count)
        return;
    while (wfs_sub_sat(room, SPARE_DESCRIPTORS) <= count) {
        wfs_resident *oldest = wfs_longest_idle(table, NULL, false);
        if (!oldest)
            return;
        room += descriptors_of(oldest);
        wfs_resident_drop(oldest, "it was idle, and descriptors were needed");
    }
}

static int admit(wfs_resident *copy, uint64_t needed, const wfs_memory *memory, bool may_unpin,
                 wfs_error *error)
{
    wfs_residents *table = copy->table;
    if (copy->as_file && !admit_file(table))
        return wfs_fail(error, ENOMEM, "%s: too many tensors are preloaded",
                        wfs_resident_name(copy));
    WFS_AUTOFREE wfs_victim *idle = NULL;
    size_t count = 0;
    for (wfs_resident *other = table->copies; other && !copy->ahead_for; other = other->next) {
        wfs_victim victim = {other, wfs_resident_bytes(other), other->idle_since};
        if (wfs_resident_is_on(other, &copy->device) && wfs_resident_is_idle(other) &&
            !WFS_APPEND(idle, count, victim))
            return wfs_fail_memory(error);
    }
    struct wfs_ioc_memory use = wfs_usage_of(table, &copy->device, memory);
    size_t chosen;
    if (!wfs_admit(needed, use.headroom, idle, count, &chosen))
        return may_unpin && wfs_admit(needed, use.headroom + use.mapped, idle, count, &chosen)
                   ? -EAGAIN
                   : wfs_usage_refuse(copy, needed, use.headroom, error);
    for (size_t i = 0; i < wfs_min(chosen, count); i++)
        wfs_resident_drop(idle[i].resident, "it was idle, and another copy needed its memory");
    return 0;
}

/* A worker may have pinned more since the admission; it finds the budget spent, and stops. */
static void charge(const wfs_resident *copy, uint64_t bytes)
{
    if (copy->device.type == WFS_DEVICE_CPU)
        copy->table->devices->host_budget->active += bytes;
}

int wfs_reservation_take(wfs_resident *copy, uint64_t size, const wfs_memory *memory,
                         bool may_unpin, wfs_error *error)
{
    WFS_TRY(admit(copy, size * copy->replicas, memory, may_unpin, error));
    copy->size = size;
    charge(copy, wfs_resident_bytes(copy));
    return 0;
}

/* All that is still to come has to be within the limit. But only this much has to be free, since
 * the builder's own tensors fill the device until it has copied them. */
static int enlarge(wfs_resident *copy, uint64_t size, const wfs_memory *memory, bool may_unpin,
                   wfs_error *error)
{
    WFS_LOCK(&copy->table->lock);
    WFS_TRY(admit(copy, copy->total - copy->size, &(wfs_memory){UINT64_MAX, memory->total},
                  may_unpin, error));
    WFS_TRY(admit(copy, size, memory, may_unpin, error));
    charge(copy, size);
    copy->size += size;
    return 0;
}

int wfs_reservation_enlarge(wfs_resident *copy, uint64_t size, const wfs_memory *memory,
                            const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_reserve_descriptors(copy->table, 1);
    int result = enlarge(copy, size, memory, true, error);
    if (result != -EAGAIN)
        return result;
    wfs_reservation_unpin(copy->table->devices, progress);
    return enlarge(copy, size, memory, false, error);
}

#include "backend/resident.h"

#include <string.h>

#include "backend/admission.h"
#include "core/clock.h"
#include "core/size.h"
#include "core/team.h"

/* Seconds for which an eviction waits for a load to stop. */
#define MAX_STOPPING 1.0

void wfs_residents_open(wfs_residents *table, wfs_devices *devices)
{
    *table = (wfs_residents){.devices = devices, .lock = PTHREAD_MUTEX_INITIALIZER};
    wfs_cond_init(&table->changed);
}

uint64_t wfs_copy_bytes(const wfs_copy *copy)
{
    return copy->size * copy->replicas;
}

bool wfs_copy_is_idle(const wfs_copy *copy)
{
    return !copy->loading && !copy->waiters && !copy->holds && !copy->kept;
}

static void free_copy(wfs_copy *copy)
{
    for (size_t i = 0; i < copy->replicas; i++)
        wfs_cleanup_close(&copy->fds[i]);
    wfs_transfer_clear(&copy->transfer);
    free(copy->name);
    free(copy);
}
WFS_DEFINE_AUTOPTR(wfs_copy, free_copy)

static void discharge(wfs_copy *copy)
{
    for (size_t i = 0; i < copy->replicas; i++) {
        wfs_cleanup_close(&copy->fds[i]);
        copy->fds[i] = -1;
    }
    if (copy->device.type == WFS_DEVICE_CPU)
        copy->table->devices->ledger->active -= wfs_copy_bytes(copy);
}

void wfs_copy_drop(wfs_copy *copy)
{
    wfs_copy **link = &copy->table->copies;
    while (*link != copy)
        link = &(*link)->next;
    *link = copy->next;
    for (wfs_hold *hold = copy->holds; hold; hold = hold->next)
        hold->copy = NULL;
    if (!copy->error.code) {
        copy->table->evictions++;
        discharge(copy);
    }
    free_copy(copy);
}

static void stop_waiting(wfs_copy *copy)
{
    copy->idle_since = wfs_now();
    if (--copy->waiters == 0 && (copy->error.code || copy->cancelled))
        wfs_copy_drop(copy);
}

static int note_progress(void *context, uint64_t done, uint64_t total)
{
    wfs_copy *copy = context;
    WFS_LOCK(&copy->table->lock);
    copy->loaded = copy->replica * total + done;
    return copy->cancelled;
}

static void *load(void *argument)
{
    wfs_copy *copy = argument;
    wfs_transfer *transfer = &copy->transfer;
    wfs_watch watch = {note_progress, copy};
    wfs_error error;
    uint64_t size = copy->as_file ? transfer->layout.length : copy->size;
    int fd = 0;
    for (; fd >= 0 && copy->replica < copy->replicas; copy->replica++) {
        transfer->done = transfer->target_count = 0;
        fd = copy->backend->load(copy->backend, transfer, size, copy->nodes[copy->replica], &watch,
                                 &error);
        copy->fds[copy->replica] = fd;
    }
    if (copy->device.type == WFS_DEVICE_CUDA)
        wfs_devices_count(copy->table->devices, &transfer->traffic);
    wfs_transfer_clear(transfer);

    wfs_residents *table = copy->table;
    WFS_LOCK(&table->lock);
    copy->loading = false;
    if (fd < 0) {
        copy->error = error;
        discharge(copy);
    } else {
        copy->loaded = copy->total;
        table->loads++;
    }
    pthread_cond_broadcast(&table->changed);
    stop_waiting(copy);
    return NULL;
}

static wfs_copy *find(const wfs_residents *table, const wfs_attachment *a)
{
    for (wfs_copy *copy = table->copies; copy; copy = copy->next)
        if (copy->version == a->version && copy->as_file == a->as_file && !copy->error.code &&
            !copy->cancelled && wfs_device_equal(&copy->device, &a->device) &&
            strcmp(copy->name, a->name) == 0)
            return copy;
    return NULL;
}

/* Everything that may block, so the lock is not held. */
static int plan(wfs_copy *copy, const wfs_attachment *a, bool unpin, const wfs_watch *watch,
                wfs_memory *memory, wfs_error *error)
{
    wfs_devices *devices = copy->table->devices;
    for (size_t i = 0; unpin && i < devices->gpu_count; i++)
        if (devices->gpus[i].has_answered)
            devices->gpus[i].backend->unpin(devices->gpus[i].backend, watch);
    WFS_TRY(a->build(a->context, &copy->transfer.layout, error));
    WFS_TRY(wfs_devices_get(devices, &a->device, watch, &copy->backend, error));
    WFS_TRY(copy->backend->memory(copy->backend, memory, watch, error));
    if (!memory->granule)
        return wfs_fail(error, ENOTSUP,
                        "%s cannot be shared on %s, whose driver lacks the virtual-memory calls; "
                        "load it instead",
                        a->name, wfs_device_name(&a->device).text);

    bool mirror = a->device.type == WFS_DEVICE_CPU && !a->as_file &&
                  devices->settings.numa.strategy == WFS_NUMA_MIRROR;
    copy->replicas = mirror ? wfs_numa_nodes(copy->nodes) : 1;
    if (copy->replicas == 1)
        copy->nodes[0] = -1;
    for (size_t i = 0; i < copy->replicas; i++)
        copy->fds[i] = -1;
    copy->transfer.wants_huge_pages = a->as_file;
    copy->size = wfs_round_up(wfs_max(copy->transfer.layout.length, 1), memory->granule);
    copy->total = copy->transfer.layout.length * copy->replicas;
    int64_t all;
    if (__builtin_mul_overflow(copy->size, copy->replicas, &all))
        return wfs_fail(error, ENOMEM, "%s is too large for any memory", a->name);
    return 0;
}

/* Starts a load unless another caller did while the lock was let go. */
static int start_load(wfs_residents *table, const wfs_attachment *a, bool unpin,
                      const wfs_watch *watch, wfs_error *error)
{
    WFS_AUTOPTR(wfs_copy) copy = malloc(sizeof(*copy));
    if (!copy)
        return wfs_fail_memory(error);
    /* The loader counts as a waiter. */
    *copy = (wfs_copy){.table = table,
                       .name = strdup(a->name),
                       .version = a->version,
                       .device = a->device,
                       .as_file = a->as_file,
                       .loading = true,
                       .waiters = 1};
    wfs_memory memory;
    pthread_mutex_unlock(&table->lock);
    int result = copy->name ? plan(copy, a, unpin, watch, &memory, error) : wfs_fail_memory(error);
    pthread_mutex_lock(&table->lock);
    if (result < 0 || find(table, a))
        return result;
    WFS_TRY(wfs_admit(table, copy, &memory, !unpin, error));
    result = wfs_thread_start(NULL, load, copy, error);
    if (result < 0) {
        discharge(copy);
        return result;
    }
    copy->next = table->copies;
    table->copies = WFS_STEAL(copy);
    return 0;
}

static int grant(wfs_copy *copy, wfs_attachment *a, wfs_error *error)
{
    a->size = copy->size;
    copy->kept |= a->keep;
    if (a->keep)
        return 0;
    a->hold = malloc(sizeof(*a->hold));
    if (!a->hold)
        return wfs_fail_memory(error);
    *a->hold = (wfs_hold){copy->holds, copy, copy->fds[0], .uid = a->uid};
    for (size_t i = 1; i < copy->replicas; i++)
        if (copy->nodes[i] == a->node)
            a->hold->fd = copy->fds[i];
    copy->holds = a->hold;
    return 0;
}

int wfs_residents_attach(wfs_residents *table, wfs_attachment *attachment, const wfs_watch *watch,
                         wfs_error *error)
{
    WFS_LOCK(&table->lock);
    wfs_copy *copy;
    for (bool unpin = false; !(copy = find(table, attachment)); unpin = true) {
        int result = start_load(table, attachment, unpin, watch, error);
        if (result < 0 && (result != -EAGAIN || unpin))
            return result;
    }
    copy->waiters++;
    for (bool stop = false; copy->loading && !stop;) {
        wfs_wait_until(&table->changed, &table->lock, wfs_now() + WFS_WATCH_PERIOD);
        uint64_t loaded = copy->loaded;
        pthread_mutex_unlock(&table->lock);
        stop = wfs_watch_stops(watch, loaded, copy->total);
        pthread_mutex_lock(&table->lock);
    }
    attachment->loaded = copy->loaded;
    attachment->total = copy->total;
    int result = copy->loading      ? wfs_fail_stopped(error)
                 : copy->error.code ? wfs_fail_with(error, &copy->error)
                                    : grant(copy, attachment, error);
    stop_waiting(copy);
    return result;
}

int wfs_hold_confirm(wfs_residents *table, wfs_hold *hold, pid_t pid)
{
    WFS_LOCK(&table->lock);
    hold->firm = true;
    hold->pid = pid;
    return hold->copy ? hold->fd : -ENOKEY;
}

void wfs_hold_release(wfs_residents *table, wfs_hold *hold)
{
    WFS_LOCK(&table->lock);
    if (hold->copy) {
        wfs_hold **link = &hold->copy->holds;
        while (*link != hold)
            link = &(*link)->next;
        *link = hold->next;
        hold->copy->idle_since = wfs_now();
    }
    free(hold);
}

/* A token alone does not count: its owner may have been killed, and can attach again if not. */
static bool is_in_use(const wfs_copy *copy)
{
    for (const wfs_hold *hold = copy->holds; hold; hold = hold->next)
        if (hold->firm)
            return true;
    return copy->waiters > copy->loading;
}

/* Lets go of the lock if it has to stop a load. One whose source stalls stays listed and charged
 * until it returns, and frees nothing now. */
static uint64_t evict(wfs_copy *copy, double deadline)
{
    copy->cancelled = true;
    copy->waiters++;
    while (copy->loading && wfs_now() < deadline)
        wfs_wait_until(&copy->table->changed, &copy->table->lock, deadline);
    uint64_t bytes = copy->loading ? 0 : wfs_copy_bytes(copy);
    stop_waiting(copy);
    return bytes;
}

static bool matches(const wfs_copy *copy, const char *name, const wfs_device *device)
{
    return !copy->error.code && !copy->cancelled && (!name || strcmp(copy->name, name) == 0) &&
           (device->type == WFS_DEVICE_ANY || wfs_device_equal(&copy->device, device));
}

int wfs_residents_evict(wfs_residents *table, const char *name, const wfs_device *device,
                        bool spare_kept, uint64_t *freed, wfs_error *error)
{
    WFS_LOCK(&table->lock);
    *freed = 0;
    double deadline = wfs_now() + MAX_STOPPING;
    for (wfs_copy *copy = table->copies; copy;) {
        if (matches(copy, name, device) && !is_in_use(copy) && !(spare_kept && copy->kept)) {
            *freed += evict(copy, deadline);
            copy = table->copies;
        } else {
            copy = copy->next;
        }
    }
    for (wfs_copy *copy = table->copies; name && copy; copy = copy->next) {
        if (!matches(copy, name, device) || !is_in_use(copy))
            continue;
        /* What `weightfsctl load` asked for ends here, so the copy expires after its holders. */
        copy->kept &= spare_kept;
        WFS_AUTO(wfs_text) holders = {0};
        wfs_describe_holders(&holders, copy);
        return wfs_fail(error, EBUSY, "%s, so it stays on %s", holders.data ? holders.data : name,
                        wfs_device_name(&copy->device).text);
    }
    return 0;
}

void wfs_residents_expire(wfs_residents *table)
{
    wfs_devices *devices = table->devices;
    wfs_devices_expire(devices);
    WFS_LOCK(&table->lock);
    for (wfs_copy *copy = table->copies, *next; copy; copy = next) {
        next = copy->next;
        if (wfs_copy_is_idle(copy) && wfs_now() - copy->idle_since >= devices->settings.keep)
            wfs_copy_drop(copy);
    }
}

void wfs_residents_clear(wfs_residents *table)
{
    if (!table->devices)
        return;
    uint64_t freed;
    wfs_residents_evict(table, NULL, &(wfs_device){WFS_DEVICE_ANY}, false, &freed, NULL);
    WFS_LOCK(&table->lock);
    while (table->copies)
        pthread_cond_wait(&table->changed, &table->lock);
}

#include "service/resident/table.h"

#include <assert.h>
#include <string.h>

#include "base/clock.h"
#include "base/size.h"
#include "os/threads.h"
#include "service/resident/deadlock.h"
#include "service/resident/reservation.h"
#include "source/interrupt.h"

/* Seconds between two reports on a head start, which may last as long as its program. */
#define AHEAD_PERIOD 0.2

void wfs_residents_open(wfs_residents *table, wfs_devices *devices)
{
    *table = (wfs_residents){.devices = devices, .lock = PTHREAD_MUTEX_INITIALIZER};
    wfs_cond_init(&table->changed);
}

static int note_progress(void *context, uint64_t done, uint64_t total)
{
    wfs_resident *copy = context;
    WFS_LOCK(&copy->table->lock);
    copy->loaded = copy->replica * total + done;
    return copy->state == WFS_RESIDENT_STOPPING;
}

static bool is_stopping(void *context)
{
    wfs_resident *copy = context;
    WFS_LOCK(&copy->table->lock);
    return copy->state == WFS_RESIDENT_STOPPING;
}

static void choose_replicas(wfs_resident *copy, const wfs_attachment *a)
{
    bool mirror = a->device.type == WFS_DEVICE_CPU && !a->as_file && !a->key &&
                  copy->table->devices->settings.numa.strategy == WFS_NUMA_MIRROR;
    copy->replicas = mirror ? wfs_numa_nodes(copy->nodes) : 1;
    if (copy->replicas == 1)
        copy->nodes[0] = -1;
    for (size_t i = 0; i < copy->replicas; i++)
        copy->fds[i] = -1;
}

/* Lets go of the lock, since a worker may have to start. */
static int reach_device(wfs_resident *copy, bool unpin, const wfs_progress_hook *progress,
                        wfs_memory *memory, wfs_error *error)
{
    wfs_residents *table = copy->table;
    pthread_mutex_unlock(&table->lock);
    if (unpin)
        wfs_reservation_unpin(table->devices, progress);
    int result = wfs_devices_get(table->devices, &copy->device, progress, &copy->backend, error);
    if (result == 0)
        result = copy->backend->memory(copy->backend, memory, progress, error);
    pthread_mutex_lock(&table->lock);
    if (result == 0 && !memory->granule)
        return wfs_fail(error, ENOTSUP,
                        "%s cannot be shared on %s, whose driver lacks the virtual-memory calls; "
                        "load it instead",
                        wfs_resident_name(copy), wfs_device_name(&copy->device).text);
    return result;
}

/* The copy is listed already, with a size of 0 until this has made room for it. */
static int reserve(wfs_resident *copy, const wfs_progress_hook *progress, wfs_error *error)
{
    WFS_LOCK(&copy->table->lock);
    uint64_t length = copy->transfer.layout.length;
    copy->total = length * copy->replicas;
    for (bool unpin = false;; unpin = true) {
        wfs_memory memory = {0};
        WFS_TRY(reach_device(copy, unpin, progress, &memory, error));
        assert(memory.granule);
        uint64_t size = wfs_round_up(wfs_max(length, 1), memory.granule);
        int64_t all;
        if (__builtin_mul_overflow(size, copy->replicas, &all))
            return wfs_fail(error, ENOMEM, "%s is too large for any memory",
                            wfs_resident_name(copy));
        int result = wfs_reservation_take(copy, size, &memory, !unpin, error);
        if (result != -EAGAIN || unpin)
            return result;
    }
}

static int load(wfs_resident *copy, wfs_error *error)
{
    WFS_INTERRUPTIBLE(is_stopping, copy);
    wfs_transfer *transfer = &copy->transfer;
    wfs_progress_hook progress = {note_progress, copy};
    WFS_TRY(reserve(copy, &progress, error));
    uint64_t size = copy->as_file ? transfer->layout.length : copy->size;
    for (; copy->replica < copy->replicas; copy->replica++) {
        transfer->done = transfer->target_count = 0;
        copy->fds[copy->replica] = copy->backend->load(
            copy->backend, transfer, size, copy->nodes[copy->replica], &progress, error);
        WFS_TRY(copy->fds[copy->replica]);
    }
    return 0;
}

/* All that may take long happens here, so it goes on when those who asked for it are interrupted.
 */
static void *run_loader(void *argument)
{
    wfs_resident *copy = argument;
    wfs_transfer *transfer = &copy->transfer;
    int result = load(copy, &copy->error);
    wfs_counters added = {0};
    if (copy->device.type == WFS_DEVICE_CUDA)
        added.traffic = transfer->traffic;
    wfs_transfer_clear(transfer);

    WFS_LOCK(&copy->table->lock);
    wfs_resident_count(copy, &added);
    if (result < 0 || copy->state == WFS_RESIDENT_STOPPING)
        wfs_resident_set_ended(copy);
    else
        wfs_resident_set_ready(copy);
    wfs_resident_stop_waiting(copy);
    return NULL;
}

static bool is_of_same_checkpoint(const wfs_resident *copy, const wfs_attachment *a,
                                  const wfs_identity *identity)
{
    if (copy->key && a->key && copy->description != a->description)
        return false;
    return wfs_identity_equal(&copy->identity, identity);
}

static wfs_resident *find(const wfs_residents *table, const wfs_attachment *a,
                          const wfs_identity *identity)
{
    for (wfs_resident *copy = table->copies; copy; copy = copy->next)
        if (wfs_resident_can_be_found(copy) && copy->as_file == a->as_file &&
            strcmp(copy->key ? copy->key : "", a->key ? a->key : "") == 0 &&
            wfs_device_equal(&copy->device, &a->device) && is_of_same_checkpoint(copy, a, identity))
            return copy;
    return NULL;
}

static void supersede(wfs_residents *table, const wfs_attachment *a, const wfs_identity *identity)
{
    for (wfs_resident *copy = table->copies, *next; copy; copy = next) {
        next = copy->next;
        wfs_label *label = wfs_labels_find(&copy->labels, a->name, a->volume);
        if (wfs_identity_is_outdated(&copy->identity, identity))
            wfs_labels_supersede_all(&copy->labels);
        else if (label && !is_of_same_checkpoint(copy, a, identity))
            wfs_label_supersede(label);
        else
            continue;
        if (wfs_resident_is_obsolete(copy))
            wfs_resident_drop(copy, "its files have changed");
    }
}

static int start_loader(wfs_resident *copy, const wfs_attachment *a, wfs_error *error)
{
    copy->transfer.layout = *a->layout;
    *a->layout = (wfs_layout){0};
    copy->transfer.wants_huge_pages = a->as_file;
    copy->waiters = 1;
    return wfs_thread_start(NULL, run_loader, copy, error);
}

static int prepare_building(wfs_resident *copy, const wfs_attachment *a,
                            const wfs_progress_hook *progress, wfs_error *error)
{
    if (!(copy->key = strdup(a->key)))
        return wfs_fail_memory(error);
    wfs_memory memory;
    return reach_device(copy, false, progress, &memory, error);
}

static char *describe_origin(const wfs_attachment *a)
{
    if (a->key)
        return wfs_format("published as %s by %s", a->key, a->asker);
    const char *purpose = a->keep ? "to be kept" : "to be attached";
    if (a->is_ahead)
        purpose = "as a head start";
    size_t count = a->layout->source_count;
    const char *first = count ? wfs_source_path(a->layout->sources[0]) : "no file";
    if (count > 1)
        return wfs_format("from %s and %zu more, %s for %s", first, count - 1, purpose, a->asker);
    return wfs_format("from %s, %s for %s", strcmp(first, a->name) == 0 ? "that file" : first,
                      purpose, a->asker);
}

/* Starts a load, or a building, unless another caller did while the lock was let go. */
static int start_load(wfs_residents *table, wfs_attachment *a, const wfs_identity *identity,
                      const wfs_progress_hook *progress, wfs_error *error)
{
    WFS_AUTOPTR(wfs_resident) copy = malloc(sizeof(*copy));
    if (!copy)
        return wfs_fail_memory(error);
    *copy = (wfs_resident){.table = table,
                           .device = a->device,
                           .as_file = a->as_file,
                           .builder = a->key ? a->claimant : 0,
                           .description = a->description,
                           .builder_socket = a->socket,
                           .ahead_for = a->is_ahead ? a : NULL,
                           .origin = describe_origin(a),
                           .began = wfs_now()};
    WFS_TRY(wfs_identity_copy(&copy->identity, identity, error));
    if (!copy->origin || !wfs_labels_add(&copy->labels, a->name, a->volume, a->version))
        return wfs_fail_memory(error);
    choose_replicas(copy, a);
    if (a->key) {
        WFS_TRY(prepare_building(copy, a, progress, error));
        if (find(table, a, identity))
            return 0;
        a->builds = true;
    } else {
        WFS_TRY(start_loader(copy, a, error));
    }
    copy->next = table->copies;
    table->copies = WFS_STEAL(copy);
    return 0;
}

static int grant(wfs_resident *copy, wfs_attachment *a, wfs_error *error)
{
    a->size = copy->size;
    wfs_label *label = wfs_labels_find(&copy->labels, a->name, a->volume);
    if (label && !label->superseded)
        label->kept |= a->keep;
    if (a->keep)
        return 0;
    a->lease = malloc(sizeof(*a->lease));
    if (!a->lease)
        return wfs_fail_memory(error);
    *a->lease =
        (wfs_lease_record){copy->leases, copy, copy->fds[0], a->key != NULL, a->uid, a->pid};
    for (size_t i = 1; i < copy->replicas; i++)
        if (copy->nodes[i] == a->node)
            a->lease->fd = copy->fds[i];
    copy->leases = a->lease;
    return 0;
}

/* The first one on the device that is the checkpoint's, or is made from it. */
static wfs_resident *find_any(const wfs_residents *table, const wfs_attachment *a,
                              const wfs_identity *identity, bool only_ahead)
{
    for (wfs_resident *copy = table->copies; copy; copy = copy->next)
        if (wfs_resident_can_be_found(copy) && (copy->ahead_for || !only_ahead) &&
            wfs_device_equal(&copy->device, &a->device) &&
            wfs_identity_equal(&copy->identity, identity))
            return copy;
    return NULL;
}

/* EOWNERDEAD if the copy's builder gives up. */
static int attach_once(wfs_residents *table, wfs_attachment *attachment,
                       const wfs_identity *identity, const wfs_progress_hook *progress,
                       wfs_error *error)
{
    WFS_LOCK(&table->lock);
    supersede(table, attachment, identity);
    wfs_resident *copy = attachment->key ? find_any(table, attachment, identity, true) : NULL;
    if (copy)
        wfs_resident_evict(copy, "it was a head start, and the program converts its tensors",
                           wfs_now() + WFS_MAX_STOPPING);
    while (!(copy = find(table, attachment, identity)))
        WFS_TRY(start_load(table, attachment, identity, progress, error));
    copy->ahead_for = NULL;
    if (attachment->builds) {
        int result = grant(copy, attachment, error);
        if (result < 0)
            wfs_resident_drop(copy, NULL);
        return result;
    }
    if (!wfs_labels_add(&copy->labels, attachment->name, attachment->volume, attachment->version))
        return wfs_fail_memory(error);
    WFS_TRY(wfs_claimant_begin_wait(copy, attachment->claimant, error));
    copy->waiters++;
    for (bool stop = false; copy->state == WFS_RESIDENT_LOADING && !stop;) {
        wfs_wait_until(&table->changed, &table->lock, wfs_now() + WFS_PROGRESS_PERIOD);
        uint64_t loaded = copy->loaded;
        uint64_t total = copy->total;
        pthread_mutex_unlock(&table->lock);
        stop = wfs_progress_stops(progress, loaded, total);
        pthread_mutex_lock(&table->lock);
    }
    wfs_claimant_end_wait(table, attachment->claimant);
    attachment->loaded = copy->loaded;
    attachment->total = copy->total;
    int result;
    if (copy->state == WFS_RESIDENT_LOADING)
        result = wfs_fail_stopped(error);
    else if (copy->state == WFS_RESIDENT_ENDED)
        result = wfs_fail_with(error, &copy->error);
    else
        result = grant(copy, attachment, error);
    wfs_resident_stop_waiting(copy);
    return result;
}

int wfs_residents_attach(wfs_residents *table, wfs_attachment *attachment,
                         const wfs_progress_hook *progress, wfs_error *error)
{
    WFS_AUTO(wfs_identity) identity = {0};
    WFS_TRY(wfs_identity_of(&identity, attachment->layout, progress, error));
    /* The building may take long, and needs none of its descriptors. */
    if (attachment->key)
        wfs_layout_clear(attachment->layout);
    int result;
    do
        result = attach_once(table, attachment, &identity, progress, error);
    while (attachment->key && result == -EOWNERDEAD);
    return result;
}

int wfs_residents_load_ahead(wfs_residents *table, wfs_attachment *attachment,
                             const wfs_progress_hook *progress, wfs_error *error)
{
    WFS_AUTO(wfs_identity) identity = {0};
    WFS_TRY(wfs_identity_of(&identity, attachment->layout, progress, error));
    WFS_LOCK(&table->lock);
    supersede(table, attachment, &identity);
    if (find_any(table, attachment, &identity, false))
        return 0;
    attachment->is_ahead = true;
    WFS_TRY(start_load(table, attachment, &identity, progress, error));
    for (bool stop = false;;) {
        wfs_resident *copy = table->copies;
        while (copy && !(copy->ahead_for == attachment && wfs_resident_can_be_found(copy)))
            copy = copy->next;
        if (!copy)
            return 0;
        if (stop) {
            wfs_resident_evict(copy, "it was a head start, and the program did not use it", 0);
            return wfs_fail_stopped(error);
        }
        uint64_t loaded = copy->loaded;
        uint64_t total = copy->total;
        pthread_mutex_unlock(&table->lock);
        stop = wfs_progress_stops(progress, loaded, total);
        pthread_mutex_lock(&table->lock);
        if (!stop)
            wfs_wait_until(&table->changed, &table->lock, wfs_now() + AHEAD_PERIOD);
    }
}

static void abandon(wfs_resident *copy)
{
    wfs_error_set(&copy->error, EOWNERDEAD, "its builder has given up");
    wfs_resident_set_ended(copy);
    if (!copy->waiters)
        wfs_resident_drop(copy, NULL);
}

int wfs_lease_activate(wfs_residents *table, wfs_lease_record *lease, pid_t pid)
{
    WFS_LOCK(&table->lock);
    lease->is_active = true;
    lease->pid = pid;
    return lease->copy ? lease->fd : -ENOKEY;
}

void wfs_lease_end(wfs_residents *table, wfs_lease_record *lease)
{
    WFS_LOCK(&table->lock);
    if (lease->copy) {
        wfs_lease_record **link = &lease->copy->leases;
        while (*link != lease)
            link = &(*link)->next;
        *link = lease->next;
        lease->copy->idle_since = wfs_now();
        if (lease->copy->state == WFS_RESIDENT_LOADING)
            abandon(lease->copy);
    }
    free(lease);
}

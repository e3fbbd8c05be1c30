#include "service/server/status.h"

#include <string.h>

#include "backend/worker/client.h"
#include "base/clock.h"
#include "base/json.h"
#include "base/size.h"
#include "service/resident/usage.h"

/* Seconds for which a status waits for the GPUs. */
#define PATIENCE 0.5

static const wfs_device host = {WFS_DEVICE_CPU};

/* With BACKEND NULL, the GPU is not asked and its headroom is unknown. */
static struct wfs_ioc_memory gpu_use(wfs_residents *table, const wfs_device *device,
                                     wfs_backend *backend, const wfs_progress_hook *progress)
{
    wfs_memory memory;
    bool known = backend && backend->memory(backend, &memory, progress, NULL) == 0;
    if (!known)
        memory = (wfs_memory){.total = UINT64_MAX};
    WFS_LOCK(&table->lock);
    struct wfs_ioc_memory use = wfs_usage_of(table, device, &memory);
    use.headroom = known ? use.headroom : UINT64_MAX;
    return use;
}

static bool is_listed(const wfs_resident *copy, uint64_t volume)
{
    return copy->state != WFS_RESIDENT_ENDED && wfs_labels_chief_in(&copy->labels, volume);
}

int wfs_status_is_overdue(void *deadline, uint64_t done, uint64_t total)
{
    return wfs_now() > *(double *)deadline;
}

/* Starts no worker, and does not keep one from ending. Without PROGRESS, it asks none. */
static void look(wfs_residents *table, uint64_t volume, const wfs_progress_hook *progress,
                 wfs_service_state *state)
{
    wfs_devices *devices = table->devices;
    *state = (wfs_service_state){.pid = (uint64_t)getpid(), .device_count = 1};
    for (size_t i = 0; i < devices->gpu_count; i++) {
        const wfs_known_gpu *gpu = &devices->gpus[i];
        if (!gpu->has_answered)
            continue;
        bool asks = progress && wfs_worker_pid(gpu->backend);
        wfs_device_state *row = &state->devices[state->device_count++];
        row->device = gpu->device;
        row->use = gpu_use(table, &gpu->device, asks ? gpu->backend : NULL, progress);
        row->staging = devices->host_budget->staging[i];
        row->worker = (uint64_t)wfs_worker_pid(gpu->backend);
    }
    WFS_LOCK(&table->lock);
    state->devices[0] = (wfs_device_state){host, wfs_usage_of(table, &host, NULL)};
    for (const wfs_resident *copy = table->copies; copy; copy = copy->next) {
        if (!is_listed(copy, volume))
            continue;
        state->resident++;
        for (const wfs_lease_record *lease = copy->leases; lease; lease = lease->next)
            state->leases += lease->is_active;
    }
}

void wfs_status_look(wfs_residents *table, uint64_t volume, wfs_service_state *state)
{
    double deadline = wfs_now() + PATIENCE;
    look(table, volume, &(wfs_progress_hook){wfs_status_is_overdue, &deadline}, state);
}

/* DELEGATED may be NULL. */
static wfs_counters sum_counters(const wfs_residents *table, const wfs_delegated_status *delegated)
{
    wfs_counters sum = {0};
    wfs_counters_add(&sum, &table->counters);
    if (delegated)
        wfs_counters_add(&sum, &delegated->counters);
    return sum;
}

static void set_counters(struct wfs_ioc_stats *stats, wfs_counters counters)
{
    stats->reads = counters.reads;
    stats->read_bytes = counters.read_bytes;
    stats->gpu_copies = counters.gpu_copies;
    stats->staged_bytes = counters.traffic.staged;
    stats->mapped_bytes = counters.traffic.mapped;
    stats->kernel_bytes = counters.traffic.kernel;
    stats->direct_bytes = counters.traffic.direct;
    stats->loads = counters.loads;
    stats->evictions = counters.evictions;
    stats->errors = counters.errors;
}

static void add_totals(const wfs_service_state *state, struct wfs_ioc_stats *stats)
{
    stats->resident += state->resident;
    stats->leases += state->leases;
    for (size_t i = 0; i < state->device_count; i++) {
        stats->workers += state->devices[i].worker != 0;
        stats->staging += state->devices[i].staging;
    }
}

/* A mount that delegates has no copies in OWN, but may have workers for WFS_IOC_GPU_COPY. */
static void merge_use(struct wfs_ioc_memory *own, const struct wfs_ioc_memory *delegated)
{
    uint64_t mapped = own->mapped + delegated->mapped;
    if (delegated->headroom != UINT64_MAX) {
        *own = *delegated;
    } else {
        own->limit = wfs_min(own->limit, delegated->limit);
        own->active = delegated->active;
        if (own->headroom != UINT64_MAX)
            own->headroom = wfs_min(own->headroom, wfs_sub_sat(own->limit, own->active));
    }
    own->mapped = mapped;
}

static void merge_device(wfs_service_state *state, const wfs_device_state *delegated)
{
    for (size_t i = 0; i < state->device_count; i++) {
        wfs_device_state *own = &state->devices[i];
        if (!wfs_device_equal(&own->device, &delegated->device))
            continue;
        merge_use(&own->use, &delegated->use);
        own->staging += delegated->staging;
        if (!own->worker)
            own->worker = delegated->worker;
        return;
    }
    if (state->device_count < WFS_COUNT(state->devices))
        state->devices[state->device_count++] = *delegated;
}

int wfs_status_count(wfs_residents *table, const wfs_delegated_status *delegated,
                     struct wfs_ioc_stats *stats, const wfs_progress_hook *progress,
                     wfs_error *error)
{
    wfs_backend *backend = NULL;
    bool is_gpu = stats->device.type == WFS_DEVICE_CUDA;
    stats->gpu.headroom = UINT64_MAX;
    if (is_gpu && wfs_devices_get(table->devices, &stats->device, progress, &backend, error) == 0)
        stats->gpu = gpu_use(table, &stats->device, backend, progress);
    if (is_gpu && stats->gpu.headroom == UINT64_MAX && wfs_progress_stops(progress, 0, 0))
        return wfs_fail_stopped(error);

    wfs_service_state own;
    look(table, 0, NULL, &own);
    stats->host = own.devices[0].use;
    set_counters(stats, sum_counters(table, delegated));
    add_totals(&own, stats);
    add_totals(&delegated->state, stats);
    for (size_t i = 0; i < delegated->state.device_count; i++) {
        const wfs_device_state *row = &delegated->state.devices[i];
        if (row->device.type == WFS_DEVICE_CPU)
            merge_use(&stats->host, &row->use);
        else if (wfs_device_equal(&row->device, &stats->device))
            merge_use(&stats->gpu, &row->use);
    }
    return 0;
}

static void add_device(wfs_json *json, const wfs_device_state *row)
{
    const struct wfs_ioc_memory *use = &row->use;
    wfs_json_object(json, NULL);
    wfs_json_string(json, "device", wfs_device_name(&row->device).text);
    wfs_json_number_or_null(json, "limit", use->limit, use->limit < INT64_MAX);
    wfs_json_number(json, "active", use->active);
    wfs_json_number(json, "mapped", use->mapped);
    wfs_json_number_or_null(json, "headroom", use->headroom, use->headroom != UINT64_MAX);
    wfs_json_number(json, "staging", row->staging);
    wfs_json_number_or_null(json, "worker", row->worker, row->worker != 0);
    wfs_json_end(json);
}

static const char *relative_to(const char *prefix, const char *name)
{
    size_t length = prefix ? strlen(prefix) : 0;
    if (!length || strncmp(name, prefix, length) != 0 || name[length] != '/')
        return name;
    return name + length + 1;
}

static void add_copy(wfs_json *json, const wfs_resident *copy, uint64_t volume, const char *prefix)
{
    const wfs_label *chief = wfs_labels_chief_in(&copy->labels, volume);
    wfs_json_object(json, NULL);
    wfs_json_string(json, "checkpoint", relative_to(prefix, chief->name));
    wfs_json_hex(json, "version", chief->version);
    wfs_json_array(json, "names");
    for (size_t i = 0; i < copy->labels.count; i++)
        if (!volume || copy->labels.items[i].volume == volume)
            wfs_json_string(json, NULL, relative_to(prefix, copy->labels.items[i].name));
    wfs_json_end(json);
    wfs_json_string(json, "key", copy->key);
    wfs_json_string(json, "device", wfs_device_name(&copy->device).text);
    wfs_json_number(json, "size", wfs_resident_bytes(copy));
    wfs_json_string(json, "state", copy->state == WFS_RESIDENT_READY ? "ready" : "loading");
    wfs_json_number(json, "loaded", copy->loaded);
    if (copy->state == WFS_RESIDENT_READY)
        wfs_json_rounded(json, "load_seconds", copy->load_seconds, 6);
    else
        wfs_json_null(json, "load_seconds");
    wfs_json_bool(json, "kept", wfs_labels_keep(&copy->labels));
    wfs_json_number_or_null(json, "idle", (uint64_t)(wfs_now() - copy->idle_since),
                            wfs_resident_is_idle(copy));
    wfs_json_array(json, "holders");
    for (const wfs_lease_record *lease = copy->leases; lease; lease = lease->next) {
        if (!lease->is_active)
            continue;
        wfs_json_object(json, NULL);
        wfs_json_number(json, "pid", (uint64_t)lease->pid);
        wfs_json_number(json, "uid", lease->uid);
        wfs_json_end(json);
    }
    wfs_json_end(json);
    wfs_json_end(json);
}

void wfs_status_list_copies(wfs_residents *table, uint64_t volume, const char *prefix,
                            wfs_text *out)
{
    wfs_json json = {out};
    wfs_json_array(&json, NULL);
    WFS_LOCK(&table->lock);
    for (const wfs_resident *copy = table->copies; copy; copy = copy->next)
        if (is_listed(copy, volume))
            add_copy(&json, copy, volume, prefix);
    wfs_json_end(&json);
}

static void add_users_service(wfs_json *json, const wfs_delegated_status *delegated)
{
    if (!delegated || !delegated->address[0]) {
        wfs_json_null(json, "service");
        return;
    }
    wfs_json_object(json, "service");
    wfs_json_string(json, "socket", delegated->address);
    wfs_json_number_or_null(json, "pid", delegated->state.pid, delegated->state.pid != 0);
    wfs_json_string(json, "error", delegated->problem.code ? delegated->problem.message : NULL);
    wfs_json_end(json);
}

static void add_counters(wfs_json *json, wfs_counters counters)
{
    wfs_json_object(json, "counters");
    wfs_json_number(json, "reads", counters.reads);
    wfs_json_number(json, "read_bytes", counters.read_bytes);
    wfs_json_number(json, "gpu_copies", counters.gpu_copies);
    wfs_json_number(json, "staged_bytes", counters.traffic.staged);
    wfs_json_number(json, "mapped_bytes", counters.traffic.mapped);
    wfs_json_number(json, "kernel_bytes", counters.traffic.kernel);
    wfs_json_number(json, "direct_bytes", counters.traffic.direct);
    wfs_json_number(json, "loads", counters.loads);
    wfs_json_number(json, "loaded_bytes", counters.loaded_bytes);
    wfs_json_rounded(json, "load_seconds", (double)counters.load_microseconds * 1e-6, 6);
    wfs_json_number(json, "evictions", counters.evictions);
    wfs_json_number(json, "errors", counters.errors);
    wfs_json_end(json);
}

void wfs_status_write(wfs_residents *table, const wfs_status *status, bool with_names,
                      wfs_text *out)
{
    const wfs_delegated_status *delegated = status->delegated;
    wfs_service_state state;
    wfs_status_look(table, 0, &state);
    for (size_t i = 0; delegated && i < delegated->state.device_count; i++)
        merge_device(&state, &delegated->state.devices[i]);

    wfs_json json = {out};
    wfs_json_object(&json, NULL);
    wfs_json_string(&json, "version", WFS_VERSION);
    wfs_json_number(&json, "pid", (uint64_t)getpid());
    wfs_json_string(&json, "source", status->source);
    wfs_json_string(&json, "mountpoint", status->mountpoint);
    wfs_json_string(&json, "socket", status->socket);
    add_users_service(&json, delegated);
    wfs_json_string(&json, "read_path", status->read_path);
    add_counters(&json, sum_counters(table, delegated));
    wfs_json_array(&json, "devices");
    for (size_t i = 0; i < state.device_count; i++)
        add_device(&json, &state.devices[i]);
    wfs_json_end(&json);
    wfs_text *copies = wfs_json_value(&json, "resident");
    if (!with_names)
        wfs_text_puts(copies, "[]");
    else if (delegated && delegated->state.pid)
        wfs_text_add(copies, delegated->copies.data, delegated->copies.length);
    else
        wfs_status_list_copies(table, 0, NULL, copies);
    wfs_json_finish(&json);
}

#include "service/server/status.h"

#include <inttypes.h>

#include "backend/worker/client.h"
#include "base/clock.h"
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

static void count(wfs_residents *table, struct wfs_ioc_stats *stats)
{
    wfs_devices *devices = table->devices;
    stats->errors = table->errors;
    stats->staged_bytes = devices->staged;
    stats->mapped_bytes = devices->mapped;
    stats->kernel_bytes = devices->kernel;
    stats->direct_bytes = devices->direct;
    stats->staging = wfs_host_budget_sum(devices->host_budget->staging);
    for (size_t i = 0; i < devices->gpu_count; i++)
        stats->workers += devices->gpus[i].has_answered && wfs_worker_pid(devices->gpus[i].backend);

    WFS_LOCK(&table->lock);
    stats->loads = table->loads;
    stats->evictions = table->evictions;
    stats->host = wfs_usage_of(table, &host, NULL);
    for (const wfs_resident *copy = table->copies; copy; copy = copy->next) {
        stats->resident += copy->state != WFS_RESIDENT_ENDED;
        for (const wfs_lease_record *lease = copy->leases; lease; lease = lease->next)
            stats->leases += lease->is_active;
    }
}

int wfs_status_count(wfs_residents *table, struct wfs_ioc_stats *stats,
                     const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_backend *backend = NULL;
    bool is_gpu = stats->device.type == WFS_DEVICE_CUDA;
    stats->gpu.headroom = UINT64_MAX;
    if (is_gpu && wfs_devices_get(table->devices, &stats->device, progress, &backend, error) == 0)
        stats->gpu = gpu_use(table, &stats->device, backend, progress);
    if (is_gpu && stats->gpu.headroom == UINT64_MAX && wfs_progress_stops(progress, 0, 0))
        return wfs_fail_stopped(error);
    count(table, stats);
    return 0;
}

static void add_number(wfs_text *out, const char *key, uint64_t number, bool known)
{
    wfs_text_printf(out, ", \"%s\": ", key);
    if (known)
        wfs_text_number(out, number);
    else
        wfs_text_puts(out, "null");
}

static void add_string(wfs_text *out, const char *key, const char *string)
{
    wfs_text_printf(out, ", \"%s\": ", key);
    wfs_text_json_string(out, string);
}

static void add_device(wfs_text *out, const wfs_device *device, struct wfs_ioc_memory use,
                       uint64_t staging, pid_t worker)
{
    wfs_text_printf(out, "{\"device\": \"%s\"", wfs_device_name(device).text);
    add_number(out, "limit", use.limit, use.limit < INT64_MAX);
    add_number(out, "active", use.active, true);
    add_number(out, "mapped", use.mapped, true);
    add_number(out, "headroom", use.headroom, use.headroom != UINT64_MAX);
    add_number(out, "staging", staging, true);
    add_number(out, "worker", (uint64_t)worker, worker != 0);
    wfs_text_puts(out, "}");
}

static int is_past(void *deadline, uint64_t done, uint64_t total)
{
    return wfs_now() > *(double *)deadline;
}

/* Asking for the status starts no worker, does not keep one from ending, and waits for none that
 * hangs. */
static void add_gpus(wfs_residents *table, wfs_text *out)
{
    wfs_devices *devices = table->devices;
    double deadline = wfs_now() + PATIENCE;
    wfs_progress_hook progress = {is_past, &deadline};
    for (size_t i = 0; i < devices->gpu_count; i++) {
        const wfs_known_gpu *gpu = &devices->gpus[i];
        if (!gpu->has_answered)
            continue;
        struct wfs_ioc_memory use = gpu_use(
            table, &gpu->device, wfs_worker_pid(gpu->backend) ? gpu->backend : NULL, &progress);
        wfs_text_puts(out, ", ");
        add_device(out, &gpu->device, use, devices->host_budget->staging[i],
                   wfs_worker_pid(gpu->backend));
    }
}

static void add_copy(wfs_text *out, const wfs_resident *copy)
{
    const wfs_label *chief = wfs_labels_chief(&copy->labels);
    wfs_text_puts(out, "{\"checkpoint\": ");
    wfs_text_json_string(out, chief->name);
    wfs_text_printf(out, ", \"version\": \"%016" PRIx64 "\", \"names\": [", chief->version);
    for (size_t i = 0; i < copy->labels.count; i++) {
        wfs_text_puts(out, i ? ", " : "");
        wfs_text_json_string(out, copy->labels.items[i].name);
    }
    wfs_text_puts(out, "]");
    add_string(out, "key", copy->key);
    add_string(out, "device", wfs_device_name(&copy->device).text);
    add_number(out, "size", wfs_resident_bytes(copy), true);
    add_string(out, "state", copy->state == WFS_RESIDENT_READY ? "ready" : "loading");
    add_number(out, "loaded", copy->loaded, true);
    wfs_text_printf(out, ", \"kept\": %s", wfs_labels_keep(&copy->labels) ? "true" : "false");
    add_number(out, "idle", (uint64_t)(wfs_now() - copy->idle_since), wfs_resident_is_idle(copy));
    wfs_text_puts(out, ", \"holders\": [");
    const char *separator = "";
    for (const wfs_lease_record *lease = copy->leases; lease; lease = lease->next) {
        if (lease->is_active) {
            wfs_text_printf(out, "%s{\"pid\": %d, \"uid\": %u}", separator, lease->pid, lease->uid);
            separator = ", ";
        }
    }
    wfs_text_puts(out, "]}");
}

static void add_copies(wfs_residents *table, wfs_text *out)
{
    WFS_LOCK(&table->lock);
    const char *separator = "";
    for (const wfs_resident *copy = table->copies; copy; copy = copy->next) {
        if (copy->state != WFS_RESIDENT_ENDED) {
            wfs_text_puts(out, separator);
            add_copy(out, copy);
            separator = ", ";
        }
    }
}

void wfs_status_write(wfs_residents *table, const wfs_status *status, bool with_names,
                      wfs_text *out)
{
    struct wfs_ioc_stats s = status->stats;
    count(table, &s);
    wfs_text_puts(out, "{\"version\": \"" WFS_VERSION "\"");
    add_number(out, "pid", (uint64_t)getpid(), true);
    add_string(out, "source", status->source);
    add_string(out, "mountpoint", status->mountpoint);
    add_string(out, "socket", status->socket);
    add_string(out, "read_path", status->read_path);
    wfs_text_printf(out, ", \"counters\": {\"reads\": %" PRIu64, s.reads);
    add_number(out, "read_bytes", s.read_bytes, true);
    add_number(out, "gpu_copies", s.gpu_copies, true);
    add_number(out, "staged_bytes", s.staged_bytes, true);
    add_number(out, "mapped_bytes", s.mapped_bytes, true);
    add_number(out, "kernel_bytes", s.kernel_bytes, true);
    add_number(out, "direct_bytes", s.direct_bytes, true);
    add_number(out, "loads", s.loads, true);
    add_number(out, "evictions", s.evictions, true);
    add_number(out, "errors", s.errors, true);
    wfs_text_puts(out, "}, \"devices\": [");
    add_device(out, &host, s.host, 0, 0);
    add_gpus(table, out);
    wfs_text_puts(out, "], \"resident\": [");
    if (with_names)
        add_copies(table, out);
    wfs_text_puts(out, "]}\n");
}

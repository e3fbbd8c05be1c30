/* The state of a mount, as the struct of WFS_IOC_STATS and as JSON. */
#include <inttypes.h>
#include <string.h>

#include "backend/worker.h"
#include "core/clock.h"
#include "core/path.h"
#include "fs/call.h"

static const wfs_device host = {WFS_DEVICE_CPU};

/* With BACKEND NULL, the GPU is not asked and its headroom is unknown. */
static struct wfs_ioc_memory gpu_use(wfs_mount *mount, const wfs_device *device,
                                     wfs_backend *backend, const wfs_watch *watch)
{
    wfs_memory memory;
    bool known = backend && backend->memory(backend, &memory, watch, NULL) == 0;
    if (!known)
        memory = (wfs_memory){.total = UINT64_MAX};
    WFS_LOCK(&mount->residents.lock);
    struct wfs_ioc_memory use = wfs_residents_memory(&mount->residents, device, &memory);
    use.headroom = known ? use.headroom : UINT64_MAX;
    return use;
}

static void count(wfs_mount *mount, struct wfs_ioc_stats *stats)
{
    wfs_devices *devices = &mount->devices;
    stats->reads = mount->reads;
    stats->read_bytes = mount->read_bytes;
    stats->gpu_copies = mount->gpu_copies;
    stats->errors = mount->errors;
    stats->staged_bytes = devices->staged;
    stats->mapped_bytes = devices->mapped;
    stats->kernel_bytes = devices->kernel;
    stats->direct_bytes = devices->direct;
    stats->staging = wfs_ledger_sum(devices->ledger->staging);
    for (size_t i = 0; i < devices->gpu_count; i++)
        stats->workers += devices->gpus[i].has_answered && wfs_worker_pid(devices->gpus[i].backend);

    wfs_leases_sweep(mount->leases);
    WFS_LOCK(&mount->residents.lock);
    stats->loads = mount->residents.loads;
    stats->evictions = mount->residents.evictions;
    stats->host = wfs_residents_memory(&mount->residents, &host, NULL);
    for (const wfs_copy *copy = mount->residents.copies; copy; copy = copy->next) {
        stats->resident += !copy->error.code;
        for (const wfs_hold *hold = copy->holds; hold; hold = hold->next)
            stats->leases += hold->firm;
    }
}

int wfs_call_stats(wfs_call *call, wfs_error *error)
{
    wfs_device device = call->stats.device;
    wfs_backend *backend = NULL;
    WFS_TRY(wfs_call_check_device(call, &device, error));
    call->stats = (struct wfs_ioc_stats){call->header, device, .gpu.headroom = UINT64_MAX};
    wfs_watch watch = wfs_call_watch(call, 0);
    if (device.type == WFS_DEVICE_CUDA &&
        wfs_devices_get(&call->mount->devices, &device, &watch, &backend, NULL) == 0)
        call->stats.gpu = gpu_use(call->mount, &device, backend, &watch);
    if (call->stats.gpu.headroom == UINT64_MAX && device.type == WFS_DEVICE_CUDA &&
        wfs_watch_stops(&watch, 0, 0))
        return wfs_fail_stopped(error);
    count(call->mount, &call->stats);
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
static void add_gpus(wfs_mount *mount, wfs_text *out)
{
    wfs_devices *devices = &mount->devices;
    double deadline = wfs_now() + WFS_PATIENCE;
    wfs_watch watch = {is_past, &deadline};
    for (size_t i = 0; i < devices->gpu_count; i++) {
        const wfs_known_gpu *gpu = &devices->gpus[i];
        if (!gpu->has_answered)
            continue;
        struct wfs_ioc_memory use = gpu_use(
            mount, &gpu->device, wfs_worker_pid(gpu->backend) ? gpu->backend : NULL, &watch);
        wfs_text_puts(out, ", ");
        add_device(out, &gpu->device, use, devices->ledger->staging[i],
                   wfs_worker_pid(gpu->backend));
    }
}

static void add_copy(wfs_text *out, const wfs_copy *copy)
{
    wfs_text_puts(out, "{\"checkpoint\": ");
    wfs_text_json_string(out, copy->name);
    wfs_text_printf(out, ", \"version\": \"%016" PRIx64 "\"", copy->version);
    add_string(out, "device", wfs_device_name(&copy->device).text);
    add_number(out, "size", wfs_copy_bytes(copy), true);
    add_string(out, "state", copy->loading ? "loading" : "ready");
    add_number(out, "loaded", copy->loaded, true);
    wfs_text_printf(out, ", \"kept\": %s", copy->kept ? "true" : "false");
    add_number(out, "idle", (uint64_t)(wfs_now() - copy->idle_since), wfs_copy_is_idle(copy));
    wfs_text_puts(out, ", \"holders\": [");
    const char *separator = "";
    for (const wfs_hold *hold = copy->holds; hold; hold = hold->next) {
        if (hold->firm) {
            wfs_text_printf(out, "%s{\"pid\": %d, \"uid\": %u}", separator, hold->pid, hold->uid);
            separator = ", ";
        }
    }
    wfs_text_puts(out, "]}");
}

static void add_copies(wfs_residents *table, wfs_text *out)
{
    WFS_LOCK(&table->lock);
    const char *separator = "";
    for (const wfs_copy *copy = table->copies; copy; copy = copy->next) {
        if (!copy->error.code) {
            wfs_text_puts(out, separator);
            add_copy(out, copy);
            separator = ", ";
        }
    }
}

static void add_read_path(const wfs_mount *mount, wfs_text *out)
{
    WFS_AUTO(wfs_text) sentence = {0};
    wfs_passthrough_describe(&mount->passthrough, mount->options->preload, &sentence);
    out->failed |= sentence.failed;
    add_string(out, "read_path", sentence.failed ? "" : sentence.data);
}

void wfs_status_describe(wfs_mount *mount, bool with_names, wfs_text *out)
{
    struct wfs_ioc_stats s = {0};
    count(mount, &s);
    wfs_top_state top = wfs_top_look(&mount->top);
    WFS_AUTOFREE char *file = mount->file[0] ? wfs_path_join(top.real, mount->file) : NULL;
    wfs_text_puts(out, "{\"version\": \"" WFS_VERSION "\"");
    add_number(out, "pid", (uint64_t)getpid(), true);
    add_string(out, "source", file ? file : top.real);
    add_string(out, "mountpoint", mount->mountpoint);
    add_string(out, "socket", mount->socket);
    add_read_path(mount, out);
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
    add_gpus(mount, out);
    wfs_text_puts(out, "], \"resident\": [");
    if (with_names)
        add_copies(&mount->residents, out);
    wfs_text_puts(out, "]}\n");
}

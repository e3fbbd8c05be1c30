#include "backend/devices.h"

#include <signal.h>
#include <sys/mman.h>

#include "backend/worker/client.h"
#include "os/self.h"

int wfs_devices_open(wfs_devices *devices, const wfs_settings *settings, wfs_gpu_opener open_gpu,
                     wfs_error *error)
{
    wfs_error warning;
    if (wfs_numa_check(&settings->numa, &warning) < 0)
        wfs_log("%s", warning.message);
    /* An engine's budget is private, or a forked child would share it. */
    bool is_shared = open_gpu == wfs_worker_backend_new;
    if (is_shared)
        wfs_self_hold_library();
    WFS_AUTOCLOSE int fd = is_shared ? memfd_create("weightfs-budget", MFD_CLOEXEC) : -1;
    void *budget = is_shared && (fd < 0 || ftruncate(fd, sizeof(wfs_host_budget)) < 0)
                       ? MAP_FAILED
                       : mmap(NULL, sizeof(wfs_host_budget), PROT_READ | PROT_WRITE,
                              is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, fd, 0);
    if (budget == MAP_FAILED)
        return wfs_fail(error, errno, "cannot make shared memory: %m");
    *devices = (wfs_devices){.settings = *settings,
                             .host_budget = budget,
                             .host_budget_fd = wfs_steal_fd(&fd),
                             .open_gpu = open_gpu,
                             .host = wfs_host_backend_new(settings, error),
                             .adding = PTHREAD_MUTEX_INITIALIZER};
    devices->host_budget->limit = settings->host_limit;
    return devices->host ? 0 : -ENOMEM;
}

void wfs_devices_clear(wfs_devices *devices)
{
    for (size_t i = 0; i < devices->gpu_count; i++)
        devices->gpus[i].backend->free(devices->gpus[i].backend);
    if (devices->host)
        devices->host->free(devices->host);
    if (devices->host_budget) {
        munmap(devices->host_budget, sizeof(wfs_host_budget));
        wfs_cleanup_close(&devices->host_budget_fd);
    }
}

static wfs_backend *find(wfs_devices *devices, const wfs_device *device)
{
    for (size_t i = 0; i < devices->gpu_count; i++)
        if (devices->gpus[i].has_answered && wfs_device_equal(&devices->gpus[i].device, device))
            return devices->gpus[i].backend;
    return device->type == WFS_DEVICE_CPU ? devices->host : NULL;
}

static bool is_vacant(const wfs_known_gpu *gpu)
{
    return !gpu->has_answered && !gpu->askers;
}

/* The place of DEVICE, or else a new one, or else one that is vacant. */
static size_t choose_place(const wfs_devices *devices, const wfs_device *device)
{
    for (size_t i = 0; i < devices->gpu_count; i++)
        if (wfs_device_equal(&devices->gpus[i].device, device))
            return i;
    size_t index = devices->gpu_count < WFS_MAX_GPUS ? devices->gpu_count : 0;
    while (index < WFS_MAX_GPUS && !is_vacant(&devices->gpus[index]))
        index++;
    return index;
}

static int begin_asking(wfs_devices *devices, const wfs_device *device, wfs_known_gpu **found,
                        wfs_error *error)
{
    WFS_LOCK(&devices->adding);
    size_t index = choose_place(devices, device);
    if (index == WFS_MAX_GPUS)
        return wfs_fail(error, ENODEV, "at most %d GPUs can be used", WFS_MAX_GPUS);
    wfs_known_gpu *gpu = *found = &devices->gpus[index];
    if (!gpu->backend || !wfs_device_equal(&gpu->device, device)) {
        wfs_account account = {devices->host_budget, (unsigned)index, devices->host_budget_fd};
        wfs_backend *added = devices->open_gpu(device, &devices->settings, account, error);
        if (!added)
            return wfs_fail_with(error, error);
        if (gpu->backend)
            gpu->backend->free(gpu->backend);
        gpu->device = *device;
        gpu->backend = added;
        devices->gpu_count += index == devices->gpu_count;
    }
    gpu->askers++;
    return 0;
}

/* No lock is held while a worker starts, so those of several GPUs start together. */
int wfs_devices_get(wfs_devices *devices, const wfs_device *device,
                    const wfs_progress_hook *progress, wfs_backend **backend, wfs_error *error)
{
    if ((*backend = find(devices, device)))
        return 0;
    wfs_known_gpu *gpu;
    wfs_memory memory;
    WFS_TRY(begin_asking(devices, device, &gpu, error));
    int result = gpu->backend->memory(gpu->backend, &memory, progress, error);
    WFS_LOCK(&devices->adding);
    gpu->askers--;
    gpu->has_answered |= result == 0;
    *backend = gpu->backend;
    return result;
}

void wfs_devices_expire(wfs_devices *devices)
{
    WFS_LOCK(&devices->adding);
    for (size_t i = 0; i < devices->gpu_count; i++)
        wfs_worker_expire(devices->gpus[i].backend);
}

/* A worker that has not answered yet has been given nobody's memory, and ends with its daemon. */
void wfs_devices_kill(wfs_devices *devices)
{
    for (size_t i = 0; i < devices->gpu_count; i++) {
        pid_t pid = devices->gpus[i].has_answered ? wfs_worker_pid(devices->gpus[i].backend) : 0;
        if (pid)
            kill(pid, SIGKILL);
    }
}

#include "backend/devices.h"

#include <sys/mman.h>

#include "backend/worker.h"

int wfs_devices_open(wfs_devices *devices, const wfs_settings *settings, wfs_error *error)
{
    WFS_AUTOCLOSE int fd = memfd_create("weightfs-ledger", MFD_CLOEXEC);
    void *ledger = fd < 0 || ftruncate(fd, sizeof(wfs_ledger)) < 0
                       ? MAP_FAILED
                       : mmap(NULL, sizeof(wfs_ledger), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (ledger == MAP_FAILED)
        return wfs_fail(error, errno, "cannot make shared memory: %m");
    *devices = (wfs_devices){.settings = *settings,
                             .ledger = ledger,
                             .ledger_fd = wfs_steal_fd(&fd),
                             .host = wfs_host_backend_new(settings, error),
                             .adding = PTHREAD_MUTEX_INITIALIZER};
    devices->ledger->limit = settings->host_limit;
    return devices->host ? 0 : -ENOMEM;
}

void wfs_devices_clear(wfs_devices *devices)
{
    for (size_t i = 0; i < devices->gpu_count; i++)
        devices->gpus[i].backend->free(devices->gpus[i].backend);
    if (devices->host)
        devices->host->free(devices->host);
    if (devices->ledger) {
        munmap(devices->ledger, sizeof(wfs_ledger));
        close(devices->ledger_fd);
    }
}

static wfs_backend *find(wfs_devices *devices, const wfs_device *device)
{
    for (size_t i = 0; i < devices->gpu_count; i++)
        if (wfs_device_equal(&devices->gpus[i].device, device))
            return devices->gpus[i].backend;
    return device->type == WFS_DEVICE_CPU ? devices->host : NULL;
}

int wfs_devices_get(wfs_devices *devices, const wfs_device *device, wfs_backend **backend,
                    wfs_error *error)
{
    if ((*backend = find(devices, device)))
        return 0;
    WFS_LOCK(&devices->adding);
    if ((*backend = find(devices, device)))
        return 0;
    if (devices->gpu_count == WFS_MAX_GPUS)
        return wfs_fail(error, ENODEV, "one mount serves at most %d GPUs", WFS_MAX_GPUS);
    wfs_account account = {devices->ledger, (unsigned)devices->gpu_count};
    wfs_backend *added =
        wfs_worker_backend_new(device, &devices->settings, account, devices->ledger_fd, error);
    if (!added)
        return -ENOMEM;
    wfs_memory memory;
    int result = added->memory(added, &memory, error);
    if (result < 0) {
        added->free(added);
        return result;
    }
    devices->gpus[account.index] = (wfs_known_gpu){*device, added};
    devices->gpu_count++;
    *backend = added;
    return 0;
}

void wfs_devices_count(wfs_devices *devices, const wfs_traffic *traffic)
{
    devices->staged += traffic->staged;
    devices->mapped += traffic->mapped;
    devices->kernel += traffic->kernel;
    devices->direct += traffic->direct;
}

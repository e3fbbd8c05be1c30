#include "backend/cuda/driver/device.h"

#include "backend/cuda/driver/module_version.h"

int wfs_gpu_open(wfs_gpu *gpu, const wfs_device *device, wfs_error *error)
{
    WFS_TRY(wfs_cuda_load(&gpu->cu, error));
    WFS_TRY(wfs_cuda_find(gpu->cu, device, &gpu->device, error));
    int host_tables;
    WFS_CUDA_TRY(gpu->cu, "inspecting the GPU",
                 DeviceGetAttribute(
                     &host_tables, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
                     gpu->device));
    gpu->host_tables = host_tables;
    int integrated;
    WFS_CUDA_TRY(gpu->cu, "inspecting the GPU",
                 DeviceGetAttribute(&integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED, gpu->device));
    gpu->is_integrated = integrated;
    gpu->may_register_files = wfs_module_spares_files();
    char bus_id[32];
    if (gpu->cu->DeviceGetPCIBusId(bus_id, sizeof(bus_id), gpu->device) == CUDA_SUCCESS)
        gpu->settings.numa.home = wfs_numa_device_node(bus_id, gpu->settings.numa.home);

    WFS_AUTO(wfs_cuda_scope) scope = {0};
    WFS_TRY(wfs_cuda_enter(&scope, gpu->device, error));
    if (!(gpu->side = wfs_side_of(gpu->cu, gpu->device, gpu->settings.owns_gpu)))
        return wfs_fail_memory(error);
    WFS_CUDA_TRY(gpu->cu, "making a context", PrimaryRetain(&gpu->primary, gpu->device));
    wfs_cuda_watch_exit();
    gpu->context_id = wfs_cuda_context_id(gpu->cu);
    return 0;
}

void wfs_gpu_close(wfs_gpu *gpu)
{
    gpu->cu->PrimaryRelease(gpu->device);
}

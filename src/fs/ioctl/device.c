/* The ioctls that put bytes on a device: WFS_IOC_GPU_COPY, WFS_IOC_ATTACH, and the evictions. */
#include <string.h>

#include "fs/ioctl/call.h"
#include "service/resident/reservation.h"

static int plan_piece(const wfs_call *call, const wfs_manifest *manifest, size_t index,
                      wfs_transfer *transfer, wfs_error *error)
{
    const wfs_node *node = call->handle->node;
    const struct wfs_ioc_piece *piece = &call->copy.pieces[index];
    bool on_tensor = node->kind == WFS_NODE_TENSOR;
    if (on_tensor && piece->tensor != WFS_COPY_THIS)
        return wfs_fail(error, EINVAL,
                        "piece %zu: on a tensor file, the tensor must be WFS_COPY_THIS", index);
    if (piece->buffer >= call->copy.buffer_count && piece->length)
        return wfs_fail(error, EINVAL, "piece %zu: there is no buffer %u", index, piece->buffer);
    uint64_t tensor = on_tensor                        ? node->content.number
                      : piece->tensor == WFS_COPY_THIS ? WFS_LAYOUT
                                                       : piece->tensor;
    wfs_piece found = {tensor, piece->offset, piece->length, wfs_pointer(piece->to)};
    return wfs_manifest_send_piece(manifest, &found, piece->buffer, transfer, error);
}

static int plan_copy(const wfs_call *call, wfs_transfer *transfer, wfs_error *error)
{
    const struct wfs_ioc_gpu_copy *copy = &call->copy;
    const wfs_manifest *manifest;
    WFS_TRY(wfs_call_manifest(call, true, &manifest, error));
    WFS_TRY(wfs_call_check_device(call, &copy->device, error));
    if (copy->device.type != WFS_DEVICE_CUDA)
        return wfs_fail(error, EINVAL, "the device must be WFS_DEVICE_CUDA, with a GPU's UUID");
    if (copy->buffer_count > WFS_COPY_MAX_BUFFERS || copy->piece_count > WFS_COPY_MAX_PIECES)
        return wfs_fail(error, EINVAL, "one request takes at most %d buffers and %d pieces",
                        WFS_COPY_MAX_BUFFERS, WFS_COPY_MAX_PIECES);
    for (size_t i = 0; i < copy->piece_count; i++)
        WFS_TRY(plan_piece(call, manifest, i, transfer, error));
    if (copy->done > transfer->layout.length)
        return wfs_fail(error, EINVAL, "`done` is %ju, but the pieces have %ju bytes in all",
                        (uintmax_t)copy->done, (uintmax_t)transfer->layout.length);
    transfer->done = copy->done;
    /* An open tensor file holds its version; a directory does not. */
    return call->handle->node->kind == WFS_NODE_CHECKPOINT
               ? wfs_manifest_check_paths(manifest, error)
               : 0;
}

int wfs_call_gpu_copy(wfs_call *call, wfs_error *error)
{
    struct wfs_ioc_gpu_copy *copy = &call->copy;
    wfs_devices *devices = &call->mount->service.devices;
    WFS_AUTO(wfs_transfer) transfer = {0};
    wfs_backend *backend;
    WFS_TRY(plan_copy(call, &transfer, error));
    wfs_progress_hook progress = wfs_call_progress(call, 0);
    WFS_TRY(wfs_devices_get(devices, &copy->device, &progress, &backend, error));
    progress = wfs_call_progress(call, copy->slice_ms);
    wfs_buffers buffers = {copy->buffers, copy->buffer_count};
    int result = backend->copy(backend, &transfer, &buffers, &progress, error);
    wfs_devices_count(devices, &transfer.traffic);
    call->mount->gpu_copies += result == 0;
    copy->done = transfer.done;
    return result;
}

static char *resident_name(const wfs_node *node)
{
    return wfs_format("%s%s", node->folder->path, node->content.parsed->fileset->name);
}

int wfs_call_attach(wfs_call *call, wfs_error *error)
{
    struct wfs_ioc_attach *attach = &call->attach;
    wfs_mount *mount = call->mount;
    const wfs_manifest *manifest;
    bool keep = call->header.flags & WFS_IOC_ATTACH_KEEP;
    WFS_TRY(wfs_call_manifest(call, false, &manifest, error));
    WFS_TRY(wfs_call_check_device(call, &attach->device, error));
    if (attach->device.type == WFS_DEVICE_ANY)
        return wfs_fail(error, EINVAL, "the device must be WFS_DEVICE_CPU or WFS_DEVICE_CUDA");
    if (keep && !wfs_call_is_owner(call))
        return wfs_fail(error, EACCES, "only the mounting user and root may keep a copy resident");
    WFS_TRY(wfs_manifest_check_paths(manifest, error));
    WFS_AUTOFREE char *name = resident_name(call->handle->node);
    if (!name)
        return wfs_fail_memory(error);

    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(wfs_manifest_whole(manifest, &layout, error));
    wfs_attachment attachment = {
        &layout,           name, manifest->version, attach->device, (int)attach->node,
        call->request.uid, keep};
    wfs_progress_hook progress = wfs_call_progress(call, attach->slice_ms);
    wfs_server_sweep(mount->service.server);
    wfs_reserve_descriptors(&mount->service.table, layout.source_count);
    int result = wfs_residents_attach(&mount->service.table, &attachment, &progress, error);
    attach->done = attachment.loaded;
    attach->total = attachment.total;
    attach->size = attachment.size;
    memcpy(attach->socket, mount->socket, sizeof(attach->socket));
    WFS_TRY(result);
    return keep ? 0
                : wfs_server_offer(mount->service.server, attachment.lease, attach->token, error);
}

static int evict(wfs_call *call, const char *name, const wfs_layout *layout, wfs_error *error)
{
    wfs_service *service = &call->mount->service;
    wfs_eviction eviction = {name, layout, call->evict.device,
                             call->header.flags & WFS_IOC_EVICT_SPARE_KEPT};
    wfs_server_sweep(service->server);
    return wfs_residents_evict(&service->table, &eviction, &call->evict.freed, error);
}

static int check_eviction(const wfs_call *call, wfs_error *error)
{
    if (!wfs_call_is_owner(call))
        return wfs_fail(error, EACCES, "only the mounting user and root may evict");
    return wfs_call_check_device(call, &call->evict.device, error);
}

int wfs_call_evict(wfs_call *call, wfs_error *error)
{
    WFS_TRY(check_eviction(call, error));
    if (call->header.flags & WFS_IOC_EVICT_ALL)
        return evict(call, NULL, NULL, error);
    const wfs_manifest *manifest;
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(wfs_call_manifest(call, false, &manifest, error));
    WFS_TRY(wfs_manifest_whole(manifest, &layout, error));
    WFS_AUTOFREE char *name = resident_name(call->handle->node);
    return name ? evict(call, name, &layout, error) : wfs_fail_memory(error);
}

int wfs_call_evict_name(wfs_call *call, wfs_error *error)
{
    const wfs_node *node = call->handle->node;
    const char *below = call->evict_name.name;
    WFS_TRY(check_eviction(call, error));
    if (!memchr(below, '\0', sizeof(call->evict_name.name)) || below[0] == '/')
        return wfs_fail(error, EINVAL, "the name must be a relative path that ends with a NUL");
    if (node->kind != WFS_NODE_FOLDER && (node->kind != WFS_NODE_ROOT || *below))
        return wfs_fail(error, EINVAL,
                        "this request is for a directory that mirrors one of SOURCE");
    WFS_AUTOFREE char *name = wfs_format("%s%s", node->folder->path, below);
    if (!name)
        return wfs_fail_memory(error);
    if (wfs_has_suffix(name, "/"))
        name[strlen(name) - 1] = '\0';
    return evict(call, name, NULL, error);
}

/* The ioctls that put bytes on a device: WFS_IOC_GPU_COPY, WFS_IOC_ATTACH, and the evictions. */
#include <stdio.h>
#include <string.h>

#include "fs/ioctl/call.h"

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
    uint64_t whole = on_tensor ? node->content.number : WFS_LAYOUT;
    uint64_t tensor = piece->tensor == WFS_COPY_THIS ? whole : piece->tensor;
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
    wfs_counters_add(&call->mount->service.table.counters,
                     &(wfs_counters){.traffic = transfer.traffic, .gpu_copies = result == 0});
    copy->done = transfer.done;
    return result;
}

/* Gives REQUEST the name of what lies at BELOW in the call's folder. */
static int set_name(const wfs_call *call, const char *below, wfs_service_request *request,
                    wfs_error *error)
{
    char *name = request->name;
    int length =
        snprintf(name, sizeof(request->name), "%s%s", call->handle->node->folder->path, below);
    if (length >= (int)sizeof(request->name))
        return wfs_fail(error, ENAMETOOLONG, "%s: the path is too long", below);
    if (wfs_has_suffix(name, "/"))
        name[length - 1] = '\0';
    return 0;
}

/* Sends REQUEST about the call's checkpoint, or about no checkpoint if MANIFEST is NULL. */
static int ask_service(wfs_call *call, wfs_service_request *request, const wfs_manifest *manifest,
                       uint32_t slice_ms, wfs_answer *answer, wfs_error *error)
{
    WFS_AUTO(wfs_layout) layout = {0};
    if (manifest) {
        request->version = manifest->version;
        WFS_TRY(set_name(call, call->handle->node->content.parsed->fileset->name, request, error));
        WFS_TRY(wfs_manifest_whole(manifest, &layout, error));
    }
    wfs_progress_hook progress = wfs_call_progress(call, slice_ms);
    return wfs_service_ask_for_mount(&call->mount->service, request, manifest ? &layout : NULL,
                                     call->request.uid, &progress, answer, error);
}

static int choose_ask(const wfs_call *call, uint32_t *ask, wfs_error *error)
{
    *ask = WFS_ASK_TOKEN;
    if (call->header.flags & WFS_IOC_ATTACH_KEEP) {
        *ask = WFS_ASK_KEEP;
        if (!wfs_call_is_owner(call))
            return wfs_fail(error, EACCES,
                            "only the mounting user and root may keep a copy resident");
    } else if (call->header.flags & WFS_IOC_ATTACH_TICKET) {
        *ask = WFS_ASK_TICKET;
        if (call->request.uid != call->mount->uid)
            return wfs_fail(error, EACCES, "only the mounting user may publish in its service");
    }
    return 0;
}

int wfs_call_attach(wfs_call *call, wfs_error *error)
{
    struct wfs_ioc_attach *attach = &call->attach;
    const wfs_manifest *manifest;
    wfs_service_request request = {.node = attach->node, .device = attach->device};
    WFS_TRY(wfs_call_manifest(call, false, &manifest, error));
    WFS_TRY(wfs_call_check_device(call, &attach->device, error));
    if (attach->device.type == WFS_DEVICE_ANY)
        return wfs_fail(error, EINVAL, "the device must be WFS_DEVICE_CPU or WFS_DEVICE_CUDA");
    WFS_TRY(choose_ask(call, &request.ask, error));
    WFS_TRY(wfs_manifest_check_paths(manifest, error));

    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    int result = ask_service(call, &request, manifest, attach->slice_ms, &answer, error);
    attach->done = answer.report.done;
    attach->total = answer.report.total;
    attach->size = answer.report.size;
    memcpy(attach->token, answer.report.token, sizeof(attach->token));
    const char *socket = answer.address[0] ? answer.address : call->mount->socket;
    if (snprintf(attach->socket, sizeof(attach->socket), "%s", socket) >=
        (int)sizeof(attach->socket))
        return wfs_fail(error, ENAMETOOLONG, "%s: the socket's path is too long", socket);
    return result;
}

static int evict(wfs_call *call, wfs_service_request *request, const wfs_manifest *manifest,
                 wfs_error *error)
{
    request->ask = WFS_ASK_EVICT;
    request->flags |= call->header.flags;
    request->device = call->evict.device;
    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    int result = ask_service(call, request, manifest, 0, &answer, error);
    /* The user's service is sent the sources, and one that has just changed cannot be. */
    if (manifest && (result == -ESTALE || result == -EIO || result == -ENOENT)) {
        request->flags |= WFS_ASK_BY_NAME;
        answer.address[0] = '\0';
        result = ask_service(call, request, NULL, 0, &answer, error);
        if (result == -ENOENT)
            result = 0;
    }
    call->evict.freed = answer.report.size;
    return result;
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
    const wfs_manifest *manifest = NULL;
    if (!(call->header.flags & WFS_IOC_EVICT_ALL))
        WFS_TRY(wfs_call_manifest(call, false, &manifest, error));
    return evict(call, &(wfs_service_request){0}, manifest, error);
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
    wfs_service_request request = {.flags = WFS_ASK_BY_NAME};
    WFS_TRY(set_name(call, below, &request, error));
    return evict(call, &request, NULL, error);
}

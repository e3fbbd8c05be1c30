/* Checks an ioctl's struct, runs its handler on the right thread, and replies. */
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/size.h"
#include "fs/ioctl/call.h"
#include "os/threads.h"
#include "source/interrupt.h"

typedef struct wfs_command {
    unsigned number; /* as this release defines it */
    const char *name;
    /* Of the struct when the request was first released. It must never change: programs of that
     * time still send so much, and the fields that came later then read as zero. */
    size_t first_size;
    int (*run)(wfs_call *call, wfs_error *error);
    bool waits; /* on a GPU or a load, so it must not occupy a thread that serves reads */
    uint32_t flags;
    size_t reserved_offset;
    size_t reserved_size;
} wfs_command;

#define NAMED(number) number, #number
#define RESERVED(type) offsetof(struct type, reserved), sizeof(((struct type *)0)->reserved)

static const wfs_command commands[] = {
    {NAMED(WFS_IOC_INFO), 1440, wfs_call_info, false, 0, RESERVED(wfs_ioc_info)},
    {NAMED(WFS_IOC_GPU_COPY), 13400, wfs_call_gpu_copy, true, 0, RESERVED(wfs_ioc_gpu_copy)},
    {NAMED(WFS_IOC_ATTACH), 2168, wfs_call_attach, true,
     WFS_IOC_ATTACH_KEEP | WFS_IOC_ATTACH_TICKET, RESERVED(wfs_ioc_attach)},
    {NAMED(WFS_IOC_EVICT), 1104, wfs_call_evict, true, WFS_IOC_EVICT_ALL | WFS_IOC_EVICT_SPARE_KEPT,
     RESERVED(wfs_ioc_evict)},
    {NAMED(WFS_IOC_STATS), 1304, wfs_call_stats, true, 0, RESERVED(wfs_ioc_stats)},
    {NAMED(WFS_IOC_DESCRIBE), 15416, wfs_call_describe, false, 0, RESERVED(wfs_ioc_describe)},
    {NAMED(WFS_IOC_EVICT_NAME), 5200, wfs_call_evict_name, true, WFS_IOC_EVICT_SPARE_KEPT,
     RESERVED(wfs_ioc_evict)},
    {NAMED(WFS_IOC_EXTENT), 5232, wfs_call_extent, false, WFS_IOC_EXTENT_PACKED,
     RESERVED(wfs_ioc_extent)},
};

int wfs_call_manifest(const wfs_call *call, bool tensor_will_do, const wfs_manifest **manifest,
                      wfs_error *error)
{
    const wfs_node *node = call->handle->node;
    bool is_tensor = node->kind == WFS_NODE_TENSOR && tensor_will_do;
    if (node->view != &wfs_tensors_view || (node->kind != WFS_NODE_CHECKPOINT && !is_tensor))
        return wfs_fail(error, EINVAL,
                        "this request is for a checkpoint's directory%s under tensors/",
                        tensor_will_do ? " or a tensor file" : "");
    *manifest = call->handle->manifest;
    uint64_t version = call->header.version;
    if (version != (*manifest)->version && !(is_tensor && version == 0))
        return wfs_fail(
            error, ESTALE,
            "%s: the request is for version %016jx, but this is %016jx; ask WFS_IOC_INFO",
            node->content.parsed->fileset->name, (uintmax_t)version,
            (uintmax_t)(*manifest)->version);
    return 0;
}

bool wfs_call_is_owner(const wfs_call *call)
{
    return call->request.uid == 0 || call->request.uid == call->mount->uid;
}

int wfs_call_check_device(const wfs_call *call, const wfs_device *device, wfs_error *error)
{
    if (!wfs_device_is_valid(device))
        return wfs_fail(error, EINVAL,
                        "the device's type is unknown, or its reserved field is set");
    if (device->type == WFS_DEVICE_CUDA && !wfs_call_is_owner(call) &&
        !call->mount->options->gpu_other)
        return wfs_fail(error, EACCES,
                        "GPU requests are for the mounting user and root, unless the mount has "
                        "-o gpu_other");
    return 0;
}

static int should_stop(void *context, uint64_t done, uint64_t total)
{
    const wfs_call *call = context;
    return wfs_request_is_interrupted(&call->request) ||
           (call->deadline > 0 && wfs_now() >= call->deadline);
}

wfs_progress_hook wfs_call_progress(wfs_call *call, uint32_t slice_ms)
{
    call->deadline = slice_ms ? wfs_now() + slice_ms * 1e-3 : 0;
    return (wfs_progress_hook){should_stop, call};
}

static bool is_zero(const char *bytes, size_t size)
{
    return size == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0);
}

static int check(const wfs_call *call, wfs_error *error)
{
    const wfs_command *command = call->command;
    if (!command)
        return wfs_fail(error, ENOTTY, "weightfs " WFS_VERSION " has no such request");
    size_t known = _IOC_SIZE(command->number);
    if (call->size < command->first_size)
        return wfs_fail(error, EINVAL, "the struct has %zu bytes, but this request needs %zu",
                        call->size, command->first_size);
    if (!is_zero(call->bytes + known, wfs_sub_sat(call->size, known)))
        return wfs_fail(error, E2BIG,
                        "the struct sets fields past byte %zu, which weightfs " WFS_VERSION
                        " does not know",
                        known);
    if (call->header.flags & ~command->flags)
        return wfs_fail(error, EINVAL, "the flags %#x are unknown",
                        call->header.flags & ~command->flags);
    if (call->header.reserved ||
        !is_zero(call->bytes + command->reserved_offset, command->reserved_size))
        return wfs_fail(error, EINVAL, "a reserved field is not zero");
    return 0;
}

/* A negative result rather than fuse_reply_err, which would copy nothing back. */
static void finish(wfs_call *call, int result, wfs_error *error)
{
    if (result == -ECANCELED && call->mount->stopping)
        result = wfs_fail(error, ESHUTDOWN, "the daemon is ending");
    else if (result == -ECANCELED)
        result = wfs_fail(error, EINTR, "interrupted; send the request again to go on");
    if (result == -ESTALE)
        call->handle->node->folder->stale = true;
    if (result < 0 && result != -EINTR && !call->is_answer) {
        call->mount->service.table.counters.errors++;
        wfs_log_failure("failed after %.3f s in %s for uid %u: %s",
                        wfs_now() - call->request.started,
                        call->command ? call->command->name : "an unknown ioctl", call->request.uid,
                        error->message);
    }
    memset(call->header.message, 0, sizeof(call->header.message));
    if (result < 0)
        memcpy(call->header.message, error->message, strlen(error->message));
    /* A struct that is too small gets as much of the message as fits. */
    if (call->size > offsetof(struct wfs_ioc_header, message) && call->size < sizeof(call->header))
        call->bytes[call->size - 1] = '\0';
    fuse_req_t kernel = wfs_request_claim(&call->request);
    if (kernel)
        fuse_reply_ioctl(kernel, result, call->bytes, call->size);
    wfs_request_clear(&call->request);
    free(call);
}

static void count_request(wfs_mount *mount, bool begins)
{
    WFS_LOCK(&mount->lock);
    mount->ioctls = begins ? mount->ioctls + 1 : mount->ioctls - 1;
    if (mount->stopping)
        pthread_cond_broadcast(&mount->changed);
}

static void *run_apart(void *argument)
{
    wfs_call *call = argument;
    wfs_mount *mount = call->mount;
    wfs_error error;
    WFS_INTERRUPTIBLE(wfs_request_is_unwanted, &call->request);
    finish(call, call->command->run(call, &error), &error);
    count_request(mount, false);
    return NULL;
}

void wfs_ioctl(fuse_req_t request, fuse_ino_t id, unsigned command, void *argument,
               struct fuse_file_info *file, unsigned flags, const void *in, size_t in_size,
               size_t out_size)
{
    bool ours =
        _IOC_TYPE(command) == WFS_IOC_MAGIC && in_size == _IOC_SIZE(command) && out_size == in_size;
    wfs_call *call = ours ? calloc(1, sizeof(*call)) : NULL;
    if (!call) {
        fuse_reply_err(request, ours ? ENOMEM : ENOTTY);
        return;
    }
    call->mount = fuse_req_userdata(request);
    call->handle = wfs_handle_of(file);
    call->request =
        (wfs_request){.node = call->handle->node,
                      .handle = call->handle,
                      .writes_to_caller = _IOC_NR(command) == _IOC_NR(WFS_IOC_GPU_COPY)};
    call->size = in_size;
    if (in_size)
        memcpy(call->bytes, in, in_size);
    for (size_t i = 0; i < WFS_COUNT(commands); i++)
        if (_IOC_NR(commands[i].number) == _IOC_NR(command))
            call->command = &commands[i];

    wfs_error error;
    call->request.stops_itself = call->command && call->command->waits;
    int result = wfs_request_begin(&call->request, request) < 0 ? -ECANCELED : check(call, &error);
    if (result == 0 && call->command->waits) {
        wfs_mount *mount = call->mount;
        count_request(mount, true);
        result = wfs_thread_start(NULL, run_apart, call, &error);
        if (result == 0)
            return;
        count_request(mount, false);
    }
    finish(call, result < 0 ? result : call->command->run(call, &error), &error);
}

/* Copying pieces of a checkpoint: in this process, or by a mount's daemon. */
#include "base/size.h"
#include "lib/checkpoint.h"
#include "lib/destination.h"
#include "lib/mount.h"

/* How long the daemon copies before a caller that watches progress hears of it. Each return leaves
 * the disk and the link idle while the handles are closed and opened again. */
#define SLICE_MS 1000

typedef struct job {
    wfs_checkpoint *checkpoint;
    const wfs_piece *pieces;
    size_t count;
    wfs_progress_hook progress;
    uint64_t total;
} job;

static int check_pieces(job *self, wfs_error *error)
{
    for (size_t i = 0; i < self->count; i++) {
        const wfs_piece *piece = &self->pieces[i];
        WFS_TRY(wfs_manifest_check_piece(self->checkpoint->manifest, piece->tensor, piece->offset,
                                         piece->length, error));
        if (piece->length && !piece->to)
            return wfs_fail(error, EINVAL, "piece %zu has no destination", i);
        if (__builtin_add_overflow(self->total, piece->length, &self->total))
            return wfs_fail(error, EINVAL, "the pieces' total length overflows");
    }
    return 0;
}

/* DESTINATION is NULL for host memory. */
static int build_transfer(const job *self, const wfs_destination *destination,
                          wfs_transfer *transfer, wfs_error *error)
{
    const wfs_manifest *manifest = wfs_checkpoint_readable(self->checkpoint, error);
    if (!manifest)
        return wfs_fail_with(error, error);
    for (size_t i = 0; i < (destination ? destination->part_count : self->count); i++) {
        wfs_part part = destination ? destination->parts[i] : (wfs_part){.piece = self->pieces[i]};
        WFS_TRY(wfs_manifest_send_piece(manifest, &part.piece, part.allocation, transfer, error));
    }
    return wfs_layout_hold(&transfer->layout, error);
}

int wfs_copy_to_host(wfs_checkpoint *checkpoint, const wfs_piece *pieces, size_t count,
                     wfs_progress progress, void *context, wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    job self = {checkpoint, pieces, count, {progress, context}};
    WFS_TRY(check_pieces(&self, error));
    if (!self.total)
        return 0;
    WFS_AUTO(wfs_transfer) transfer = {0};
    WFS_TRY(build_transfer(&self, NULL, &transfer, error));
    return wfs_transfer_fill(&transfer, &checkpoint->engine->devices.settings, false,
                             &self.progress, error);
}

/* One request, and which of the destination's allocations its buffers are. */
typedef struct batch {
    struct wfs_ioc_gpu_copy request;
    size_t allocations[WFS_COPY_MAX_BUFFERS];
    uint64_t length;
} batch;

/* False if the batch is full. */
static bool batch_add(batch *self, const wfs_part *part, const wfs_destination *destination)
{
    const wfs_piece *piece = &part->piece;
    size_t index = part->allocation;
    struct wfs_ioc_gpu_copy *request = &self->request;
    const wfs_gpu_allocation *allocation = &destination->allocations[index];
    uint32_t buffer = 0;
    while (buffer < request->buffer_count && self->allocations[buffer] != index)
        buffer++;
    if (buffer == WFS_COPY_MAX_BUFFERS || request->piece_count == WFS_COPY_MAX_PIECES)
        return false;
    if (buffer == request->buffer_count) {
        self->allocations[buffer] = index;
        request->buffers[request->buffer_count++] = allocation->handle;
    }
    request->pieces[request->piece_count++] = (struct wfs_ioc_piece){
        piece->tensor == WFS_LAYOUT ? WFS_COPY_THIS : (uint32_t)piece->tensor, buffer,
        piece->offset, piece->length, (uintptr_t)piece->to - allocation->base};
    self->length += piece->length;
    return true;
}

static int send_batch(const job *self, batch *next, uint64_t before, wfs_error *error)
{
    const wfs_location *location = &self->checkpoint->location;
    for (;;) {
        int result = wfs_mount_try(location->fd, location->path, WFS_IOC_GPU_COPY,
                                   &next->request.header, error);
        if (result < 0 && result != -EINTR)
            return result;
        uint64_t done = before + (result == 0 ? next->length : next->request.done);
        if (done < self->total && wfs_progress_stops(&self->progress, done, self->total))
            return wfs_fail_stopped(error);
        if (result == 0)
            return 0;
    }
}

static int copy_by_daemon(const job *self, const wfs_destination *destination, wfs_error *error)
{
    uint64_t done = 0;
    for (size_t i = 0; done < self->total;) {
        batch next = {.request = {.header.version = self->checkpoint->manifest->version,
                                  .device = destination->allocations[0].device,
                                  .slice_ms = self->progress.report ? SLICE_MS : 0}};
        while (i < destination->part_count && batch_add(&next, &destination->parts[i], destination))
            i++;
        WFS_TRY(send_batch(self, &next, done, error));
        done += next.length;
    }
    return 0;
}

static int copy_in_process(const job *self, const wfs_destination *destination, wfs_error *error)
{
    WFS_AUTO(wfs_transfer) transfer = {0};
    WFS_TRY(build_transfer(self, destination, &transfer, error));
    wfs_backend *backend;
    WFS_TRY(wfs_devices_get(&self->checkpoint->engine->devices, &destination->allocations[0].device,
                            NULL, &backend, error));
    return backend->copy(backend, &transfer, NULL, &self->progress, error);
}

int wfs_copy_to_gpu(wfs_checkpoint *checkpoint, const wfs_piece *pieces, size_t count,
                    wfs_progress progress, void *context, wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    job self = {checkpoint, pieces, count, {progress, context}};
    WFS_TRY(check_pieces(&self, error));
    WFS_AUTO(wfs_destination) destination = {0};
    WFS_TRY(wfs_destination_locate(&destination, pieces, count, error));
    if (!destination.count)
        return 0;
    if (destination.shareable && wfs_checkpoint_uses_daemon(checkpoint)) {
        if (checkpoint->engine->devices.settings.verbose)
            wfs_log("%s: the mount's daemon copies it, since %s", checkpoint->location.path,
                    checkpoint->location.info.features & WFS_FEATURE_PLAIN_COPIES
                        ? "this process cannot read the source"
                        : "the mount has options for that");
        int result = copy_by_daemon(&self, &destination, error);
        /* ENOMEM: a worker needs a context of its own, for which a full GPU has no room. */
        if (result != -ENOTSUP && result != -ENODEV && result != -EACCES && result != -ENOMEM)
            return result;
        checkpoint->daemon_declined = true;
    }
    return copy_in_process(&self, &destination, error);
}

/* Copying pieces of a checkpoint, which this process does with its own engine's options. */
#include "base/size.h"
#include "lib/checkpoint.h"
#include "lib/destination.h"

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
    WFS_AUTO(wfs_transfer) transfer = {0};
    WFS_TRY(build_transfer(&self, &destination, &transfer, error));
    wfs_backend *backend;
    WFS_TRY(wfs_devices_get(&checkpoint->engine->devices, &destination.allocations[0].device, NULL,
                            &backend, error));
    return backend->copy(backend, &transfer, NULL, &self.progress, error);
}

/* Copying pieces of a checkpoint, which this process does with its own engine's options. */
#include "base/size.h"
#include "lib/checkpoint.h"
#include "lib/destination.h"

static int check_pieces(const wfs_manifest *manifest, const wfs_piece *pieces, size_t count,
                        uint64_t *total, wfs_error *error)
{
    for (size_t i = 0; i < count; i++) {
        const wfs_piece *piece = &pieces[i];
        WFS_TRY(
            wfs_manifest_check_piece(manifest, piece->tensor, piece->offset, piece->length, error));
        if (piece->length && !piece->to)
            return wfs_fail(error, EINVAL, "piece %zu has no destination", i);
        if (__builtin_add_overflow(*total, piece->length, total))
            return wfs_fail(error, EINVAL, "the pieces' total length overflows");
    }
    return 0;
}

/* DEVICE has only its type. The pieces' addresses say which GPU it is. */
static int copy(wfs_checkpoint *checkpoint, const wfs_piece *pieces, size_t count,
                wfs_device device, wfs_progress_hook progress, wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    uint64_t total = 0;
    WFS_TRY(check_pieces(checkpoint->manifest, pieces, count, &total, error));
    if (!total)
        return 0;
    const wfs_manifest *manifest = wfs_checkpoint_readable(checkpoint, error);
    if (!manifest)
        return wfs_fail_with(error, error);

    WFS_AUTO(wfs_transfer) transfer = {0};
    if (device.type == WFS_DEVICE_CUDA)
        WFS_TRY(wfs_send_pieces_to_gpu(manifest, pieces, count, &transfer, &device, error));
    else
        for (size_t i = 0; i < count; i++)
            WFS_TRY(wfs_manifest_send_piece(manifest, &pieces[i], 0, &transfer, error));
    WFS_TRY(wfs_layout_hold(&transfer.layout, error));
    wfs_backend *backend;
    WFS_TRY(wfs_devices_get(&checkpoint->engine->devices, &device, NULL, &backend, error));
    return backend->copy(backend, &transfer, NULL, &progress, error);
}

int wfs_copy_to_host(wfs_checkpoint *checkpoint, const wfs_piece *pieces, size_t count,
                     wfs_progress progress, void *context, wfs_error *error)
{
    return copy(checkpoint, pieces, count, (wfs_device){WFS_DEVICE_CPU},
                (wfs_progress_hook){progress, context}, error);
}

int wfs_copy_to_gpu(wfs_checkpoint *checkpoint, const wfs_piece *pieces, size_t count,
                    wfs_progress progress, void *context, wfs_error *error)
{
    return copy(checkpoint, pieces, count, (wfs_device){WFS_DEVICE_CUDA},
                (wfs_progress_hook){progress, context}, error);
}

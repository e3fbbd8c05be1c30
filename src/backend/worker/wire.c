#include "backend/worker/wire.h"

#include "layout/wire.h"

int wfs_wire_send(int socket, const wfs_transfer *transfer, wfs_error *error)
{
    WFS_TRY(wfs_layout_send(socket, &transfer->layout, error));
    return wfs_wire_put(socket, transfer->targets, transfer->target_count, sizeof(wfs_target),
                        error);
}

int wfs_wire_receive(int socket, const wfs_job *job, wfs_transfer *transfer, wfs_error *error)
{
    WFS_TRY(wfs_layout_receive(socket, &transfer->layout, error));
    transfer->done = job->done;
    transfer->target_count = job->target_count;
    return wfs_wire_get(socket, &transfer->targets, job->target_count, sizeof(wfs_target), error);
}

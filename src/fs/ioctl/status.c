/* What a mount adds to the state of its service. */
#include "service/server/status.h"
#include "base/path.h"
#include "fs/ioctl/call.h"

static void count(const wfs_mount *mount, struct wfs_ioc_stats *stats)
{
    stats->reads = mount->reads;
    stats->read_bytes = mount->read_bytes;
    stats->gpu_copies = mount->gpu_copies;
}

int wfs_call_stats(wfs_call *call, wfs_error *error)
{
    WFS_TRY(wfs_call_check_device(call, &call->stats.device, error));
    call->stats = (struct wfs_ioc_stats){call->header, call->stats.device};
    count(call->mount, &call->stats);
    wfs_progress_hook progress = wfs_call_progress(call, 0);
    wfs_server_sweep(call->mount->service.server);
    return wfs_status_count(&call->mount->service.table, &call->stats, &progress, error);
}

void wfs_status_describe(wfs_mount *mount, bool with_names, wfs_text *out)
{
    WFS_AUTO(wfs_text) read_path = {0};
    wfs_passthrough_describe(&mount->passthrough, mount->options->preload, &read_path);
    if (mount->fetchers.most)
        wfs_text_puts(&read_path, "; idle processors fetch ahead of readers");
    out->failed |= read_path.failed;
    wfs_top_state top = wfs_top_look(&mount->top);
    WFS_AUTOFREE char *file = mount->file[0] ? wfs_path_join(top.real, mount->file) : NULL;
    wfs_status status = {mount->socket, file ? file : top.real, mount->mountpoint,
                         read_path.failed ? "" : read_path.data};
    count(mount, &status.stats);
    wfs_status_write(&mount->service.table, &status, with_names, out);
}

/* What a mount adds to the state of its service. */
#include "service/server/status.h"
#include "base/clock.h"
#include "base/path.h"
#include "fs/ioctl/call.h"

/* Seconds for which a status waits for the user's service, which itself waits for its GPUs. */
#define PATIENCE 3.0

int wfs_call_stats(wfs_call *call, wfs_error *error)
{
    WFS_TRY(wfs_call_check_device(call, &call->stats.device, error));
    call->stats = (struct wfs_ioc_stats){call->header, call->stats.device};
    wfs_service *service = &call->mount->service;
    wfs_progress_hook progress = wfs_call_progress(call, 0);
    WFS_AUTO(wfs_delegated_status) delegated = {0};
    if (wfs_delegation_look(&service->delegation, &progress, &delegated) < 0)
        return wfs_fail_with(error, &delegated.problem);

    wfs_server_sweep(service->server);
    return wfs_status_count(&service->table, &delegated, &call->stats, &progress, error);
}

void wfs_status_describe(wfs_mount *mount, bool with_names, wfs_text *out)
{
    double deadline = wfs_now() + PATIENCE;
    WFS_AUTO(wfs_delegated_status) delegated = {0};
    if (wfs_delegation_look(&mount->service.delegation,
                            &(wfs_progress_hook){wfs_status_is_overdue, &deadline},
                            &delegated) == -ECANCELED)
        wfs_error_set(&delegated.problem, ETIMEDOUT, "it does not answer");
    WFS_AUTO(wfs_text) read_path = {0};
    wfs_passthrough_describe(&mount->passthrough, mount->options->preload, &read_path);
    if (mount->fetchers.most && !mount->top.store)
        wfs_text_puts(&read_path, "; idle processors fetch ahead of readers");
    out->failed |= read_path.failed;
    wfs_top_state top = wfs_top_look(&mount->top);
    WFS_AUTOFREE char *file = mount->file[0] ? wfs_path_join(top.real, mount->file) : NULL;
    wfs_status status = {mount->socket, file ? file : top.real, mount->mountpoint,
                         read_path.failed ? "" : read_path.data, .delegated = &delegated};

    wfs_status_write(&mount->service.table, &status, with_names, out);
}

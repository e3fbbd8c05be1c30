/* wfs_attach and wfs_keep, through a mount's ioctl or the user's service. */
#include <weightfs/resident.h>

#include <stdio.h>
#include <string.h>

#include "lib/checkpoint.h"
#include "lib/lease.h"
#include "lib/mount.h"
#include "os/socket.h"

/* A token is void if the copy is evicted before it is traded, which rarely happens twice. */
#define MAX_ATTEMPTS 4
/* Between reports of progress. The daemon goes on loading meanwhile. */
#define SLICE_MS 250

/* Seconds. The token has expired by then. */
#define TOKEN_TIMEOUT 6

static int ask_service(const wfs_checkpoint *checkpoint, wfs_ask ask, const wfs_device *device,
                       const wfs_progress_hook *progress, wfs_answer *answer, wfs_error *error)
{
    const wfs_manifest *manifest = checkpoint->manifest;
    wfs_service_request request = {.ask = ask,
                                   .node = (uint32_t)wfs_numa_current_node(),
                                   .device = *device,
                                   .version = manifest->version};
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(wfs_manifest_check_paths(manifest, error));
    WFS_TRY(wfs_manifest_whole(manifest, &layout, error));
    return wfs_service_ask(&request, checkpoint->location.path, &layout, progress, answer, error);
}

static int ask_mount(const wfs_checkpoint *checkpoint, uint32_t flags, const wfs_device *device,
                     const wfs_progress_hook *progress, struct wfs_ioc_attach *request,
                     wfs_error *error)
{
    const wfs_location *location = &checkpoint->location;
    for (;;) {
        *request = (struct wfs_ioc_attach){
            .header = {.flags = flags, .version = checkpoint->manifest->version},
            .device = *device,
            .node = (uint32_t)wfs_numa_current_node(),
            .slice_ms = progress->report ? SLICE_MS : 0};
        int result =
            wfs_mount_try(location->fd, location->path, WFS_IOC_ATTACH, &request->header, error);
        if (result != -EINTR)
            return result;
        if (wfs_progress_stops(progress, request->done, request->total))
            return wfs_fail_stopped(error);
    }
}

typedef struct trade {
    struct wfs_ioc_attach granted;
    wfs_answer *answer;
} trade;

/* Any other daemon refuses the token, which then is still good. */
static int trade_token(const char *path, void *context, wfs_error *error)
{
    const trade *t = context;
    const struct wfs_ioc_attach *granted = &t->granted;
    wfs_answer *answer = t->answer;
    snprintf(answer->address, sizeof(answer->address), "%s", path);
    WFS_TRY(wfs_answer_open(answer, TOKEN_TIMEOUT, error));
    int connection = answer->socket;
    int result = wfs_socket_connect(connection, path);
    if (result < 0)
        return wfs_fail_unreachable(error, -result, path);
    struct wfs_lease_reply reply = {0};
    if ((result = wfs_packet_send(connection, granted->token, sizeof(granted->token), -1)) < 0 ||
        (result = wfs_packet_receive(connection, &reply, sizeof(reply), &answer->fd)) < 0)
        return wfs_fail(error, -result, "%s: no lease was granted: %s", path,
                        result == -EAGAIN
                            ? "the daemon does not answer, and may have no descriptor left"
                            : strerror(-result));
    if (reply.error)
        return wfs_fail(error, (int)reply.error, "%s: %.*s", path, (int)sizeof(reply.message),
                        reply.message);
    if (answer->fd < 0)
        return wfs_fail(error, EMFILE, "%s: there was no room for the copy's descriptor", path);
    answer->size = granted->size;
    return 0;
}

static int lease_from_mount(const wfs_checkpoint *checkpoint, const wfs_device *device,
                            const wfs_progress_hook *progress, wfs_answer *answer, wfs_error *error)
{
    trade t = {.answer = answer};
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        WFS_TRY(ask_mount(checkpoint, 0, device, progress, &t.granted, error));
        t.granted.socket[sizeof(t.granted.socket) - 1] = '\0';
        int result = wfs_mount_reach(t.granted.socket, trade_token, &t, error);
        if (result != -ENOKEY)
            return result;
    }
    return wfs_fail_unreachable(error, ENOKEY, t.granted.socket);
}

static int attach(wfs_lease *lease, const wfs_checkpoint *checkpoint,
                  const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_answer *answer = &lease->answer;
    WFS_TRY(wfs_checkpoint_is_mounted(checkpoint)
                ? lease_from_mount(checkpoint, &lease->device, progress, answer, error)
                : ask_service(checkpoint, WFS_ASK_ATTACH, &lease->device, progress, answer, error));
    WFS_AUTOCLOSE int fd = wfs_steal_fd(&answer->fd);
    WFS_TRY(wfs_lease_reserve(lease, answer->size, error));
    WFS_TRY(wfs_lease_extend(lease, fd, answer->size, error));
    WFS_TRY(wfs_lease_settle(lease, error));
    wfs_lease_share_with_children(lease);
    return 0;
}

wfs_lease *wfs_attach(wfs_checkpoint *checkpoint, const char *device, unsigned flags,
                      wfs_progress progress, void *context, wfs_error *error)
{
    WFS_AUTOPTR(wfs_lease) lease = wfs_lease_new(__func__, device, flags, error);
    if (!lease || attach(lease, checkpoint, &(wfs_progress_hook){progress, context}, error) < 0)
        return NULL;
    return WFS_STEAL(lease);
}

int wfs_keep(wfs_checkpoint *checkpoint, const char *device, wfs_progress progress, void *context,
             wfs_error *error)
{
    wfs_progress_hook hook = {progress, context};
    wfs_device parsed;
    WFS_TRY(wfs_device_parse(device, &parsed, error));
    if (wfs_checkpoint_is_mounted(checkpoint))
        return ask_mount(checkpoint, WFS_IOC_ATTACH_KEEP, &parsed, &hook,
                         &(struct wfs_ioc_attach){0}, error);
    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    return ask_service(checkpoint, WFS_ASK_KEEP, &parsed, &hook, &answer, error);
}

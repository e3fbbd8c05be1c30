#include "lib/attach.h"

#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "lib/lease.h"
#include "lib/mount.h"
#include "lib/waiting.h"
#include "os/socket.h"

/* A token is void if the copy is evicted before it is traded, which rarely happens twice. */
#define MAX_ATTEMPTS 4
/* Between reports of progress. The daemon goes on loading meanwhile. */
#define SLICE_MS 250

/* Seconds. The token has expired by then. */
#define TOKEN_TIMEOUT 6

typedef struct asking {
    wfs_checkpoint *checkpoint;
    wfs_service_request *request;
    const wfs_progress_hook *progress;
    wfs_answer *answer;
    struct wfs_ioc_attach granted; /* by a mount */
    wfs_error claim_outcome; /* once a service has taken the ticket; its code is 0 for success */
} asking;

typedef struct held_sources {
    wfs_source **items;
    size_t count;
} held_sources;

static void held_sources_clear(held_sources *held)
{
    for (size_t i = 0; i < held->count; i++)
        wfs_source_release(held->items[i]);
    free(held->items);
}

/* The service is sent descriptors, and would not wait for as long as fetching them may take. Local
 * files are not held, since there may be more of them than descriptors. */
static int fetch_sources(const asking *a, const wfs_manifest *manifest, const wfs_layout *layout,
                         held_sources *held, wfs_error *error)
{
    WFS_WAITING(waiting, a->progress);
    WFS_TRY(wfs_manifest_check_paths(manifest, error));
    for (size_t i = 0; i < layout->source_count; i++) {
        wfs_source *source = layout->sources[i];
        if (wfs_source_is_local(source))
            continue;
        WFS_TRY(wfs_source_hold(source, error));
        if (!WFS_APPEND(held->items, held->count, source)) {
            wfs_source_release(source);
            return wfs_fail_memory(error);
        }
        wfs_source_announce(source, 0, wfs_source_size(source));
        if (wfs_source_descriptor(source) < 0)
            waiting.total += wfs_source_size(source);
    }
    for (size_t i = 0; i < held->count; i++)
        WFS_TRY(wfs_source_fetch(held->items[i], error));
    return 0;
}

static int ask_users_service(const asking *a, wfs_error *error)
{
    const wfs_manifest *manifest = wfs_checkpoint_readable(a->checkpoint, error);
    if (!manifest)
        return wfs_fail_with(error, error);
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(wfs_manifest_whole(manifest, &layout, error));
    WFS_AUTO(held_sources) held = {0};
    WFS_TRY(fetch_sources(a, manifest, &layout, &held, error));
    return wfs_service_ask(&(wfs_question){a->request, &layout, a->progress}, a->answer, error);
}

static int ask_mount(asking *a, uint32_t flags, wfs_error *error)
{
    const wfs_location *location = &a->checkpoint->location;
    struct wfs_ioc_attach *granted = &a->granted;
    for (;;) {
        *granted =
            (struct wfs_ioc_attach){.header = {.flags = flags, .version = a->request->version},
                                    .device = a->request->device,
                                    .node = a->request->node,
                                    .slice_ms = a->progress->report ? SLICE_MS : 0};
        int result =
            wfs_mount_try(location->fd, location->path, WFS_IOC_ATTACH, &granted->header, error);
        granted->socket[sizeof(granted->socket) - 1] = '\0';
        if (result == -EINVAL && flags & WFS_IOC_ATTACH_TICKET)
            return wfs_fail(
                error, EPROTO,
                "%s: the mount's daemon is too old to publish with weightfs " WFS_VERSION
                "; upgrade it, and mount again",
                location->path);
        if (result != -EINTR)
            return result;
        if (wfs_progress_stops(a->progress, granted->done, granted->total))
            return wfs_fail_stopped(error);
    }
}

/* Any other daemon refuses the token, which then is still good. */
static int trade_token(const char *path, void *context, wfs_error *error)
{
    const asking *a = context;
    const struct wfs_ioc_attach *granted = &a->granted;
    wfs_answer *answer = a->answer;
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
    answer->report.size = granted->size;
    return 0;
}

/* The same holds for a ticket. What the right service says of the claim is final. */
static int present_ticket(const char *path, void *context, wfs_error *error)
{
    asking *a = context;
    wfs_service_request claim = *a->request;
    claim.flags = WFS_ASK_WITH_TICKET;
    memcpy(claim.ticket, a->granted.token, sizeof(claim.ticket));
    snprintf(a->answer->address, sizeof(a->answer->address), "%s", path);
    wfs_error *outcome = &a->claim_outcome;
    int result = wfs_service_ask(&(wfs_question){&claim, NULL, a->progress}, a->answer, outcome);
    if (result == -ENOENT)
        return wfs_fail_unreachable(error, ENOENT, path);
    if (result == -ENOKEY || a->answer->is_unavailable)
        return wfs_fail_with(error, outcome);
    if (result == 0)
        outcome->code = 0;
    return 0;
}

/* Gets a token or a ticket from the mount, and takes that to the socket that the mount names. */
static int go_through_mount(asking *a, uint32_t flags, wfs_socket_attempt *redeem, wfs_error *error)
{
    for (int attempt = 1;; attempt++) {
        WFS_TRY(ask_mount(a, flags, error));
        int result = wfs_mount_reach(a->granted.socket, redeem, a, error);
        if (result == -ENOKEY && attempt == MAX_ATTEMPTS)
            return wfs_fail_unreachable(error, ENOKEY, a->granted.socket);
        /* A service that has ended gives the others; the mount then starts the next. */
        bool may_pass =
            result == -ENOKEY || result == -ENOENT || result == -ECONNREFUSED || result == -EPIPE;
        if (!may_pass || attempt == MAX_ATTEMPTS)
            return result;
    }
}

/* A mount's service takes claims from the mounting user. Other users, and a container that has been
 * given neither the source nor the socket, are left with a service of their own. */
static int claim_in_mount(asking *a, wfs_error *error)
{
    int result = go_through_mount(a, WFS_IOC_ATTACH_TICKET, present_ticket, error);
    if (result == 0)
        return a->claim_outcome.code ? wfs_fail_with(error, &a->claim_outcome) : 0;
    bool reads_source = a->checkpoint->reads_source;
    bool is_unreachable = result == -ENOENT || result == -ENOKEY;
    if (result != -EACCES && (reads_source || !is_unreachable))
        return result;
    a->answer->address[0] = '\0';
    /* The sources are then the mount's own files, whose stamps say less than its version. */
    if (!reads_source) {
        char *end = strchr(a->request->key, '\0');
        snprintf(end, sizeof(a->request->key) - WFS_MAX_KEY, "@%016jx",
                 (uintmax_t)a->request->version);
    }
    return ask_users_service(a, error);
}

int wfs_ask_for_copy(wfs_checkpoint *checkpoint, wfs_service_request *request,
                     const wfs_progress_hook *progress, wfs_answer *answer, wfs_error *error)
{
    asking a = {checkpoint, request, progress, answer};
    request->node = (uint32_t)wfs_numa_current_node();
    request->version = checkpoint->manifest->version;
    WFS_TRY(wfs_request_set_path(request, checkpoint->location.path, error));
    if (!checkpoint->location.in_mount)
        return ask_users_service(&a, error);
    if (request->ask == WFS_ASK_AHEAD)
        return wfs_fail(error, ENOTSUP, "it lies in a mount");
    if (request->ask == WFS_ASK_KEEP)
        return ask_mount(&a, WFS_IOC_ATTACH_KEEP, error);
    if (request->ask == WFS_ASK_CLAIM)
        return claim_in_mount(&a, error);
    return go_through_mount(&a, 0, trade_token, error);
}

static int attach(wfs_lease *lease, wfs_checkpoint *checkpoint, const wfs_progress_hook *progress,
                  wfs_error *error)
{
    wfs_answer *answer = &lease->answer;
    wfs_service_request request = {.ask = WFS_ASK_ATTACH, .device = lease->device};
    WFS_TRY(wfs_ask_for_copy(checkpoint, &request, progress, answer, error));
    WFS_AUTOCLOSE int fd = wfs_steal_fd(&answer->fd);
    WFS_TRY(wfs_lease_reserve(lease, answer->report.size, error));
    WFS_TRY(wfs_lease_extend(lease, fd, answer->report.size, error));
    WFS_TRY(wfs_lease_settle(lease, error));
    wfs_lease_share_with_children(lease);
    return 0;
}

wfs_lease *wfs_attach(wfs_checkpoint *checkpoint, const char *device, unsigned flags,
                      wfs_progress progress, void *context, wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    WFS_AUTOPTR(wfs_lease) lease = wfs_lease_new(__func__, device, flags, error);
    if (!lease || attach(lease, checkpoint, &(wfs_progress_hook){progress, context}, error) < 0)
        return NULL;
    return WFS_STEAL(lease);
}

int wfs_keep(wfs_checkpoint *checkpoint, const char *device, wfs_progress progress, void *context,
             wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    wfs_service_request request = {.ask = WFS_ASK_KEEP};
    WFS_TRY(wfs_device_parse(device, &request.device, error));
    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    return wfs_ask_for_copy(checkpoint, &request, &(wfs_progress_hook){progress, context}, &answer,
                            error);
}

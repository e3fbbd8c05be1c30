#include "service/server/service.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "backend/worker/client.h"
#include "base/clock.h"
#include "base/log.h"
#include "layout/wire.h"
#include "os/socket.h"
#include "service/resident/reservation.h"
#include "service/server/publishing.h"
#include "service/server/status.h"

/* Each source comes with a descriptor, for which there has to be room when it is received. */
static int receive_layout(wfs_service *service, int socket, wfs_layout *layout, wfs_error *error)
{
    wfs_wire_outline outline = {0};
    TEMP_FAILURE_RETRY(recv(socket, &outline, sizeof(outline), MSG_PEEK));
    wfs_reserve_descriptors(&service->table, outline.source_count);
    return wfs_layout_receive(socket, layout, error);
}

typedef struct asker {
    char text[32];
} asker;

/* A mount knows no pid of its callers that would mean anything here. */
static asker name_asker(const wfs_exchange *exchange)
{
    asker name;
    if (exchange->socket < 0)
        snprintf(name.text, sizeof(name.text), "uid %u", exchange->uid);
    else
        snprintf(name.text, sizeof(name.text), "%spid %d",
                 exchange->request.flags & WFS_ASK_AS_MOUNT ? "the mount of " : "",
                 wfs_socket_peer(exchange->socket).pid);
    return name;
}

static int attach(wfs_service *service, wfs_exchange *exchange, wfs_layout *layout,
                  const wfs_progress_hook *progress, wfs_error *error)
{
    const wfs_service_request *request = &exchange->request;
    asker name = name_asker(exchange);
    wfs_attachment attachment = {.layout = layout,
                                 .name = request->name,
                                 .version = request->version,
                                 .device = request->device,
                                 .node = (int)request->node,
                                 .uid = exchange->uid,
                                 .keep = request->ask == WFS_ASK_KEEP,
                                 .volume = request->volume,
                                 .asker = name.text};
    if (request->ask == WFS_ASK_CLAIM) {
        attachment.key = request->key;
        attachment.claimant = request->claimant;
        attachment.description = request->description;
        return wfs_publishing_answer(&service->table, &attachment, exchange, progress, error);
    }
    if (request->ask == WFS_ASK_AHEAD)
        return wfs_residents_load_ahead(&service->table, &attachment, progress, error);
    int result = wfs_residents_attach(&service->table, &attachment, progress, error);
    exchange->report.done = attachment.loaded;
    exchange->report.total = attachment.total;
    exchange->report.size = attachment.size;
    WFS_TRY(result);
    if (request->ask == WFS_ASK_TOKEN)
        return wfs_server_offer(exchange->server, attachment.lease, exchange->report.token, error);
    exchange->lease = attachment.lease;
    return 0;
}

static int issue_ticket(wfs_exchange *exchange, wfs_layout *layout, wfs_error *error)
{
    assert(layout);
    wfs_ticket *ticket = malloc(sizeof(*ticket));
    if (!ticket)
        return wfs_fail_memory(error);
    *ticket = (wfs_ticket){exchange->request, *layout};
    *layout = (wfs_layout){0};
    return wfs_server_deposit(exchange->server, ticket, exchange->report.token, error);
}

static int use_ticket(wfs_server *server, wfs_service_request *claim, wfs_layout *layout,
                      wfs_error *error)
{
    WFS_AUTOPTR(wfs_ticket) ticket = wfs_server_withdraw(server, claim->ticket);
    if (!ticket)
        return wfs_fail(error, ENOKEY, "the mount's ticket is unknown, used or expired");
    memcpy(claim->name, ticket->request.name, sizeof(claim->name));
    claim->volume = ticket->request.volume;
    claim->version = ticket->request.version;
    *layout = ticket->layout;
    ticket->layout = (wfs_layout){0};
    return 0;
}

static int evict(wfs_service *service, wfs_exchange *exchange, const wfs_layout *layout,
                 wfs_error *error)
{
    const wfs_service_request *request = &exchange->request;
    char reason[sizeof(asker) + sizeof(" asked for that")];
    snprintf(reason, sizeof(reason), "%s asked for that", name_asker(exchange).text);
    wfs_eviction eviction = {.name = request->flags & WFS_IOC_EVICT_ALL ? NULL : request->name,
                             .layout = layout,
                             .device = request->device,
                             .spare_kept = request->flags & WFS_IOC_EVICT_SPARE_KEPT,
                             .volume = request->volume,
                             .reason = reason};
    return wfs_residents_evict(&service->table, &eviction, &exchange->report.size, error);
}

/* Any request but for the status, whether it has come on the socket or from our own mount. */
static int perform(wfs_service *service, wfs_exchange *exchange, wfs_layout *layout,
                   const wfs_progress_hook *progress, wfs_error *error)
{
    if (exchange->request.ask == WFS_ASK_EVICT)
        return evict(service, exchange, layout, error);
    if (exchange->request.ask == WFS_ASK_TICKET)
        return issue_ticket(exchange, layout, error);
    return attach(service, exchange, layout, progress, error);
}

static int describe(wfs_service *service, wfs_exchange *exchange, wfs_error *error)
{
    const wfs_service_request *request = &exchange->request;
    WFS_AUTO(wfs_text) json = {0};
    if (request->flags & WFS_ASK_AS_MOUNT) {
        wfs_service_state state;
        wfs_status_look(&service->table, request->volume, &state);
        wfs_text_add(&json, &state, sizeof(state));
        wfs_status_list_copies(&service->table, request->volume, request->name, &json);
    } else {
        service->owner.describe(service->owner.context, &json);
    }
    if (json.failed)
        return wfs_fail_memory(error);
    exchange->fd = memfd_create("weightfs-status", MFD_CLOEXEC);
    if (exchange->fd < 0 || write(exchange->fd, json.data, json.length) != (ssize_t)json.length)
        return wfs_fail(error, errno, "the service cannot write its status: %m");
    exchange->report.size = json.length;
    return 0;
}

static int check(const wfs_service_request *request, wfs_error *error)
{
    bool attaches = wfs_asks_for_copy(request);
    uint32_t flags = WFS_ASK_AS_MOUNT;
    if (request->ask == WFS_ASK_EVICT)
        flags |= WFS_IOC_EVICT_ALL | WFS_IOC_EVICT_SPARE_KEPT | WFS_ASK_BY_NAME;
    if (request->ask == WFS_ASK_CLAIM)
        flags = WFS_ASK_WITH_TICKET;
    const wfs_device *device = &request->device;
    if (request->ask < WFS_ASK_ATTACH || request->ask > WFS_ASK_AHEAD || request->flags & ~flags)
        return wfs_fail(error, EINVAL, "request %u with the flags %#x is unknown", request->ask,
                        request->flags);
    if (!wfs_device_is_valid(device) || (attaches && device->type == WFS_DEVICE_ANY))
        return wfs_fail(error, EINVAL, "the request's device is neither cpu nor a GPU");
    /* Relative names are the mount's. */
    if (!memchr(request->name, '\0', sizeof(request->name)) ||
        (attaches && request->name[0] != '/' && !strstr(request->name, "://")))
        return wfs_fail(error, EINVAL, "the request's name is no absolute path");
    if (!memchr(request->key, '\0', sizeof(request->key)) ||
        (request->ask == WFS_ASK_CLAIM) != (request->key[0] != '\0'))
        return wfs_fail(error, EINVAL, "a claim has a key, and no other request has");
    return 0;
}

static int receive_mount(wfs_service *service, const wfs_exchange *exchange, wfs_error *error)
{
    char byte;
    WFS_AUTOCLOSE int fd = -1;
    if (wfs_packet_receive(exchange->socket, &byte, 1, &fd) < 0)
        return wfs_fail_stopped(error);
    return wfs_residents_add_mount(&service->table, exchange->request.volume, &fd, error);
}

static int receive_and_perform(wfs_service *service, wfs_exchange *exchange, wfs_error *error)
{
    wfs_service_request *request = &exchange->request;
    WFS_TRY(check(request, error));
    wfs_residents_forget_ended_mounts(&service->table);
    if (request->flags & WFS_ASK_AS_MOUNT)
        WFS_TRY(receive_mount(service, exchange, error));
    if (request->ask == WFS_ASK_STATUS)
        return describe(service, exchange, error);
    if (request->flags & (WFS_IOC_EVICT_ALL | WFS_ASK_BY_NAME))
        return evict(service, exchange, NULL, error);
    WFS_AUTO(wfs_layout) layout = {0};
    if (request->flags & WFS_ASK_WITH_TICKET)
        WFS_TRY(use_ticket(exchange->server, request, &layout, error));
    else
        WFS_TRY(receive_layout(service, exchange->socket, &layout, error));
    return perform(service, exchange, &layout,
                   &(wfs_progress_hook){wfs_report_progress, &exchange->socket}, error);
}

/* The request may be one that `check` has refused. */
static void log_failure(const wfs_exchange *exchange, double began, const wfs_error *error)
{
    const wfs_service_request *request = &exchange->request;
    const char *verb = "load";
    if (request->ask == WFS_ASK_EVICT)
        verb = "evict";
    else if (request->ask == WFS_ASK_STATUS)
        verb = "describe";
    else if (request->ask == WFS_ASK_CLAIM)
        verb = "publish";
    char size[sizeof(wfs_size_text) + sizeof(" ()")] = "";
    if (exchange->report.total)
        snprintf(size, sizeof(size), " (%s)", WFS_SIZE(exchange->report.total));
    wfs_log_failure("failed after %.3f s to %s %.*s%s for %s: %s", wfs_now() - began, verb,
                    (int)sizeof(request->name), request->name[0] ? request->name : "the copies",
                    size, name_asker(exchange).text, error->message);
}

static void answer(void *context, wfs_exchange *exchange)
{
    wfs_service *service = context;
    wfs_error error;
    double began = wfs_now();
    int result = receive_and_perform(service, exchange, &error);
    if (result < 0 && service->owner.revise_failure)
        service->owner.revise_failure(service->owner.context, exchange, &error);
    if (result < 0)
        wfs_error_set(&exchange->report.error, error.code, "%s", error.message);
    if (result < 0 && result != -ECANCELED) {
        service->table.counters.errors++;
        log_failure(exchange, began, &error);
    }
}

static bool gives_way(void *context)
{
    const wfs_service *service = context;
    return service->owner.gives_way(service->owner.context);
}

int wfs_service_open(wfs_service *service, const wfs_settings *settings, wfs_service_owner owner,
                     wfs_error *error)
{
    service->owner = owner;
    WFS_TRY(wfs_devices_open(&service->devices, settings, wfs_worker_backend_new, error));
    wfs_residents_open(&service->table, &service->devices);
    return 0;
}

wfs_server *wfs_service_listen(wfs_service *service, const char *path, mode_t mode,
                               wfs_error *error)
{
    return wfs_server_open(&service->table, path, mode,
                           (wfs_server_owner){answer, gives_way, service}, error);
}

int wfs_service_ask_for_mount(wfs_service *service, wfs_service_request *request,
                              wfs_layout *layout, uid_t uid, const wfs_progress_hook *progress,
                              wfs_answer *answer, wfs_error *error)
{
    int delegated = wfs_delegation_ask(&service->delegation,
                                       (wfs_question){request, layout, progress}, answer, error);
    if (delegated != WFS_NOT_DELEGATED)
        return delegated == WFS_DELEGATED ? 0 : delegated;
    wfs_exchange exchange = {service->server, .socket = -1, .uid = uid, .request = *request,
                             .fd = -1};
    wfs_server_sweep(service->server);
    if (wfs_asks_for_copy(request))
        wfs_reserve_descriptors(&service->table, layout->source_count);
    int result = perform(service, &exchange, layout, progress, error);
    assert(!exchange.lease);
    answer->address[0] = '\0';
    answer->report = exchange.report;
    return result;
}

void wfs_service_clear(wfs_service *service)
{
    wfs_delegation_clear(&service->delegation);
    wfs_residents_clear(&service->table);
    wfs_devices_clear(&service->devices);
}

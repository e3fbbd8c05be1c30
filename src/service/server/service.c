#include "service/server/service.h"

#include <poll.h>
#include <string.h>
#include <sys/mman.h>

#include "backend/worker/client.h"
#include "layout/wire.h"
#include "os/socket.h"
#include "service/resident/reservation.h"
#include "service/server/publishing.h"

/* A client that does not read gets no reports, so there is always room for the final one. */
static int report_progress(void *context, uint64_t done, uint64_t total)
{
    const wfs_exchange *exchange = context;
    struct pollfd client = {exchange->socket, POLLOUT | POLLRDHUP};
    poll(&client, 1, 0);
    if (client.revents != POLLOUT)
        return client.revents != 0;
    wfs_service_report report = {.done = done, .total = total};
    return wfs_packet_send(exchange->socket, &report, sizeof(report), -1) < 0;
}

/* Each source comes with a descriptor, for which there has to be room when it is received. */
static int receive_layout(wfs_service *service, int socket, wfs_layout *layout, wfs_error *error)
{
    wfs_wire_outline outline = {0};
    TEMP_FAILURE_RETRY(recv(socket, &outline, sizeof(outline), MSG_PEEK));
    wfs_reserve_descriptors(&service->table, outline.source_count);
    return wfs_layout_receive(socket, layout, error);
}

static int attach(wfs_service *service, wfs_exchange *exchange, wfs_error *error)
{
    const wfs_service_request *request = &exchange->request;
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(receive_layout(service, exchange->socket, &layout, error));
    wfs_attachment attachment = {&layout,
                                 request->name,
                                 request->version,
                                 request->device,
                                 (int)request->node,
                                 geteuid(),
                                 .keep = request->ask == WFS_ASK_KEEP,
                                 .volume = request->volume};
    wfs_progress_hook progress = {report_progress, exchange};
    if (request->ask == WFS_ASK_CLAIM) {
        attachment.key = request->key;
        attachment.claimant = request->claimant;
        return wfs_publishing_answer(&service->table, &attachment, exchange, &progress, error);
    }
    WFS_TRY(wfs_residents_attach(&service->table, &attachment, &progress, error));
    exchange->report.size = attachment.size;
    exchange->lease = attachment.lease;
    return 0;
}

static int evict(wfs_service *service, wfs_exchange *exchange, wfs_error *error)
{
    const wfs_service_request *request = &exchange->request;
    WFS_AUTO(wfs_layout) layout = {0};
    wfs_eviction eviction = {.name = request->flags & WFS_IOC_EVICT_ALL ? NULL : request->name,
                             .device = request->device,
                             .spare_kept = request->flags & WFS_IOC_EVICT_SPARE_KEPT,
                             .volume = request->volume};
    if (!(request->flags & (WFS_IOC_EVICT_ALL | WFS_ASK_BY_NAME))) {
        WFS_TRY(receive_layout(service, exchange->socket, &layout, error));
        eviction.layout = &layout;
    }
    return wfs_residents_evict(&service->table, &eviction, &exchange->report.size, error);
}

static int describe(const wfs_service *service, wfs_exchange *exchange, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    service->owner.describe(service->owner.context, &json);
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
    uint32_t flags = request->ask == WFS_ASK_EVICT
                         ? WFS_IOC_EVICT_ALL | WFS_IOC_EVICT_SPARE_KEPT | WFS_ASK_BY_NAME
                         : 0;
    const wfs_device *device = &request->device;
    if (request->ask < WFS_ASK_ATTACH || request->ask > WFS_ASK_CLAIM || request->flags & ~flags)
        return wfs_fail(error, EINVAL, "request %u with the flags %#x is unknown", request->ask,
                        request->flags);
    if (!wfs_device_is_valid(device) || (attaches && device->type == WFS_DEVICE_ANY))
        return wfs_fail(error, EINVAL, "the request's device is neither cpu nor a GPU");
    /* Relative names are the mount's. */
    if (!memchr(request->name, '\0', sizeof(request->name)) ||
        (attaches && request->name[0] != '/'))
        return wfs_fail(error, EINVAL, "the request's name is no absolute path");
    if (!memchr(request->key, '\0', sizeof(request->key)) ||
        (request->ask == WFS_ASK_CLAIM) != (request->key[0] != '\0'))
        return wfs_fail(error, EINVAL, "a claim has a key, and no other request has");
    return 0;
}

static void answer(void *context, wfs_exchange *exchange)
{
    wfs_service *service = context;
    wfs_error error;
    uint32_t ask = exchange->request.ask;
    int result = check(&exchange->request, &error);
    if (result == 0)
        result = ask == WFS_ASK_STATUS  ? describe(service, exchange, &error)
                 : ask == WFS_ASK_EVICT ? evict(service, exchange, &error)
                                        : attach(service, exchange, &error);
    if (result < 0 && service->owner.revise_failure)
        service->owner.revise_failure(service->owner.context, exchange->socket, &error);
    if (result < 0)
        wfs_error_set(&exchange->report.error, error.code, "%s", error.message);
    service->table.errors += result < 0 && result != -ECANCELED;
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

void wfs_service_clear(wfs_service *service)
{
    wfs_residents_clear(&service->table);
    wfs_devices_clear(&service->devices);
}

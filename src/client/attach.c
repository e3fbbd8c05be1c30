/* The resident copies of <weightfs/resident.h>. */
#include <weightfs/resident.h>

#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "backend/cuda/gpu.h"
#include "base/path.h"
#include "client/checkpoint.h"
#include "client/mount.h"
#include "os/socket.h"

/* A token is void if the copy is evicted before it is traded, which rarely happens twice. */
#define MAX_ATTEMPTS 4
/* Between reports of progress. The daemon goes on loading meanwhile. */
#define SLICE_MS 250

/* Seconds. The token has expired by then. */
#define TOKEN_TIMEOUT 6

struct wfs_lease {
    int socket;
    wfs_gpu_block block;
    void *mapping; /* of a copy on "cpu" */
    uint64_t size;
};

WFS_DEFINE_AUTOPTR(wfs_lease, wfs_lease_release)

static int fail_needs_mount(const char *path, wfs_error *error)
{
    return wfs_fail(error, ENOTSUP,
                    "%s: not inside a weightfs mount, which resident copies need; make one with "
                    "`weightfs SOURCE MOUNTPOINT`",
                    path);
}

static int make_resident(wfs_checkpoint *checkpoint, const char *device, uint32_t flags,
                         const wfs_progress_hook *progress, struct wfs_ioc_attach *request,
                         wfs_error *error)
{
    const wfs_location *location = &checkpoint->location;
    if (!wfs_checkpoint_is_mounted(checkpoint))
        return fail_needs_mount(location->path, error);
    wfs_device named;
    WFS_TRY(wfs_device_parse(device, &named, error));
    for (;;) {
        *request = (struct wfs_ioc_attach){
            .header = {.flags = flags, .version = checkpoint->manifest->version},
            .device = named,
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

/* Where this process sees the socket that the daemon calls NAMED. The caller frees it. */
static char *socket_path(const char *named)
{
    const char *given = secure_getenv("WEIGHTFS_SOCKET");
    struct stat status;
    if (!given || !*given)
        return strdup(named);
    if (stat(given, &status) < 0 || !S_ISDIR(status.st_mode))
        return strdup(given);
    const char *slash = strrchr(named, '/');
    return wfs_path_join(given, slash ? slash + 1 : named);
}

/* Returns the copy's descriptor. */
static int trade_token(wfs_lease *lease, struct wfs_ioc_attach *answer, wfs_error *error)
{
    answer->socket[sizeof(answer->socket) - 1] = '\0';
    WFS_AUTOFREE char *path = socket_path(answer->socket);
    if (!path)
        return wfs_fail_memory(error);
    WFS_AUTOCLOSE int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connection < 0)
        return wfs_fail(error, errno, "%s: no lease was granted: %m", path);
    wfs_socket_set_timeout(connection, TOKEN_TIMEOUT);
    int result = wfs_socket_connect(connection, path);
    if (result < 0)
        return wfs_fail(error, -result,
                        "%s: cannot reach the daemon's socket: %s; in a container, bind its "
                        "directory and name that in WEIGHTFS_SOCKET",
                        path, strerror(-result));
    struct wfs_lease_reply reply = {0};
    WFS_AUTOCLOSE int fd = -1;
    if ((result = wfs_packet_send(connection, answer->token, sizeof(answer->token), -1)) < 0 ||
        (result = wfs_packet_receive(connection, &reply, sizeof(reply), &fd)) < 0)
        return wfs_fail(error, -result, "%s: no lease was granted: %s", path,
                        result == -EAGAIN
                            ? "the daemon does not answer, and may have no descriptor left"
                            : strerror(-result));
    if (reply.error)
        return wfs_fail(error, (int)reply.error, "%s: %.*s", path, (int)sizeof(reply.message),
                        reply.message);
    if (fd < 0)
        return wfs_fail(error, EMFILE, "%s: there was no room for the copy's descriptor", path);
    lease->socket = wfs_steal_fd(&connection);
    return wfs_steal_fd(&fd);
}

/* Private even when read-only, since kernels before 6.7 refuse to share a sealed memfd. */
static int map_copy(wfs_lease *lease, const struct wfs_ioc_attach *answer, int fd, unsigned flags,
                    wfs_error *error)
{
    if (!answer->size)
        return 0;
    if (answer->device.type != WFS_DEVICE_CPU)
        return wfs_gpu_import(&answer->device, fd, answer->size, &lease->block, error);
    int protection = flags & WFS_ATTACH_COPY_ON_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    void *mapping = mmap(NULL, answer->size, protection, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    if (mapping == MAP_FAILED)
        return wfs_fail(error, errno, "the resident copy cannot be mapped: %m");
    lease->mapping = mapping;
    lease->size = answer->size;
    return 0;
}

static int take_lease(wfs_lease *lease, wfs_checkpoint *checkpoint, const char *device,
                      unsigned flags, const wfs_progress_hook *progress, wfs_error *error)
{
    int ordinal;
    WFS_TRY(wfs_device_ordinal(device, &ordinal, error));
    if (flags & ~WFS_ATTACH_COPY_ON_WRITE)
        return wfs_fail(error, EINVAL, "wfs_attach: unknown flags %#x", flags);
    if (flags && ordinal >= 0)
        return wfs_fail(error, EINVAL, "only a copy on cpu can be mapped copy-on-write");
    for (int attempt = 1;; attempt++) {
        struct wfs_ioc_attach answer;
        WFS_TRY(make_resident(checkpoint, device, 0, progress, &answer, error));
        WFS_AUTOCLOSE int fd = trade_token(lease, &answer, error);
        if (fd >= 0)
            return map_copy(lease, &answer, fd, flags, error);
        if (fd != -ENOKEY || attempt == MAX_ATTEMPTS)
            return fd;
    }
}

wfs_lease *wfs_attach(wfs_checkpoint *checkpoint, const char *device, unsigned flags,
                      wfs_progress progress, void *context, wfs_error *error)
{
    WFS_AUTOPTR(wfs_lease) lease = malloc(sizeof(*lease));
    if (!lease)
        return wfs_fail_memory_null(error);
    *lease = (wfs_lease){.socket = -1};
    if (take_lease(lease, checkpoint, device, flags, &(wfs_progress_hook){progress, context},
                   error) < 0)
        return NULL;
    return WFS_STEAL(lease);
}

void *wfs_lease_data(const wfs_lease *lease)
{
    return lease->mapping ? lease->mapping : wfs_pointer(lease->block.address);
}

void wfs_lease_release(wfs_lease *lease)
{
    if (!lease)
        return;
    if (lease->mapping)
        munmap(lease->mapping, lease->size);
    wfs_gpu_block_clear(&lease->block);
    wfs_cleanup_close(&lease->socket);
    free(lease);
}

int wfs_keep(wfs_checkpoint *checkpoint, const char *device, wfs_progress progress, void *context,
             wfs_error *error)
{
    struct wfs_ioc_attach request;
    return make_resident(checkpoint, device, WFS_IOC_ATTACH_KEEP,
                         &(wfs_progress_hook){progress, context}, &request, error);
}

/* Any descriptor of the mount will do for a request that concerns all of it. */
static int open_anywhere(const char *path, wfs_error *error)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return wfs_fail(error, errno, "%s: %m", path);
    return wfs_mount_open(path, error);
}

static int send_evict(const char *path, struct wfs_ioc_evict *request, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    if (request->header.flags & WFS_IOC_EVICT_ALL)
        WFS_TRY(location.fd = open_anywhere(path, error));
    else
        WFS_TRY(wfs_location_find(&location, path, error));
    request->header.version = location.info.header.version;
    return location.fd < 0
               ? -ENOTTY
               : wfs_mount_ask(location.fd, path, WFS_IOC_EVICT, &request->header, error);
}

int wfs_evict(const char *path, const char *device, unsigned flags, uint64_t *freed,
              wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    if (flags & ~(WFS_EVICT_ALL | WFS_EVICT_SPARE_KEPT))
        return wfs_fail(error, EINVAL, "wfs_evict: unknown flags %#x", flags);
    struct wfs_ioc_evict request = {
        .header.flags = (flags & WFS_EVICT_ALL ? WFS_IOC_EVICT_ALL : 0) |
                        (flags & WFS_EVICT_SPARE_KEPT ? WFS_IOC_EVICT_SPARE_KEPT : 0)};
    if (device)
        WFS_TRY(wfs_device_parse(device, &request.device, error));
    int result = send_evict(path, &request, error);
    if (freed)
        *freed = request.freed;
    return result == -ENOTTY ? fail_needs_mount(path, error) : result;
}

char *wfs_status_json(const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    WFS_AUTOCLOSE int fd = open_anywhere(path, error);
    int result = fd < 0 ? fd : wfs_mount_describe(fd, path, WFS_DESCRIBE_STATUS, 0, &json, error);
    if (result == -ENOTTY)
        (void)wfs_fail_unmounted(error, ENOTSUP, path);
    return result < 0 ? NULL : wfs_text_take(&json);
}

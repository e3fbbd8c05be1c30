/* wfs_attach and wfs_keep, through a mount's ioctl or the user's service. */
#include <weightfs/resident.h>

#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "backend/cuda/gpu.h"
#include "base/path.h"
#include "client/checkpoint.h"
#include "client/mount.h"
#include "client/service.h"
#include "os/socket.h"

/* A token is void if the copy is evicted before it is traded, which rarely happens twice. */
#define MAX_ATTEMPTS 4
/* Between reports of progress. The daemon goes on loading meanwhile. */
#define SLICE_MS 250

/* Seconds. The token has expired by then. */
#define TOKEN_TIMEOUT 6

struct wfs_lease {
    int socket;
    pid_t gpu_owner; /* the process that `block` is mapped in, if it is */
    wfs_gpu_block block;
    void *mapping; /* of a copy on "cpu" */
    uint64_t size;
};

WFS_DEFINE_AUTOPTR(wfs_lease, wfs_lease_release)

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

static int trade_token(struct wfs_ioc_attach *granted, wfs_answer *answer, wfs_error *error)
{
    granted->socket[sizeof(granted->socket) - 1] = '\0';
    WFS_AUTOFREE char *path = socket_path(granted->socket);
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
    if ((result = wfs_packet_send(connection, granted->token, sizeof(granted->token), -1)) < 0 ||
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
    *answer = (wfs_answer){wfs_steal_fd(&connection), wfs_steal_fd(&fd), granted->size};
    return 0;
}

static int lease_from_mount(const wfs_checkpoint *checkpoint, const wfs_device *device,
                            const wfs_progress_hook *progress, wfs_answer *answer, wfs_error *error)
{
    for (int attempt = 1;; attempt++) {
        struct wfs_ioc_attach granted;
        WFS_TRY(ask_mount(checkpoint, 0, device, progress, &granted, error));
        int result = trade_token(&granted, answer, error);
        if (result != -ENOKEY || attempt == MAX_ATTEMPTS)
            return result;
    }
}

/* Private even when read-only, since kernels before 6.7 refuse to share a sealed memfd. */
static int map_on_host(wfs_lease *lease, const wfs_answer *answer, unsigned flags, wfs_error *error)
{
    int protection = flags & WFS_ATTACH_COPY_ON_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    void *mapping =
        mmap(NULL, answer->size, protection, MAP_PRIVATE | MAP_NORESERVE, answer->fd, 0);
    if (mapping == MAP_FAILED)
        return wfs_fail(error, errno, "the resident copy cannot be mapped: %m");
    lease->mapping = mapping;
    lease->size = answer->size;
    return 0;
}

static int take_lease(wfs_lease *lease, wfs_checkpoint *checkpoint, const char *name,
                      unsigned flags, const wfs_progress_hook *progress, wfs_error *error)
{
    int ordinal;
    WFS_TRY(wfs_device_ordinal(name, &ordinal, error));
    if (flags & ~WFS_ATTACH_COPY_ON_WRITE)
        return wfs_fail(error, EINVAL, "wfs_attach: unknown flags %#x", flags);
    if (flags && ordinal >= 0)
        return wfs_fail(error, EINVAL, "only a copy on cpu can be mapped copy-on-write");
    wfs_device device;
    WFS_TRY(wfs_device_parse(name, &device, error));
    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    WFS_TRY(wfs_checkpoint_is_mounted(checkpoint)
                ? lease_from_mount(checkpoint, &device, progress, &answer, error)
                : ask_service(checkpoint, WFS_ASK_ATTACH, &device, progress, &answer, error));
    lease->socket = wfs_steal_fd(&answer.socket);
    if (device.type == WFS_DEVICE_CPU)
        return map_on_host(lease, &answer, flags, error);
    lease->gpu_owner = getpid();
    return wfs_gpu_import(&device, answer.fd, answer.size, &lease->block, error);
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
    /* A forked child shares the connection. It shares a mapping on "cpu" too, but none on a GPU. */
    if (lease->gpu_owner == getpid())
        shutdown(lease->socket, SHUT_RDWR);
    wfs_cleanup_close(&lease->socket);
    free(lease);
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

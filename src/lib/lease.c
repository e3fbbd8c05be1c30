#include "lib/lease.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/size.h"
#include "lib/engine.h"
#include "os/no_fork.h"

static int check(wfs_lease *lease, const char *function, const char *device, wfs_error *error)
{
    int ordinal;
    WFS_TRY(wfs_device_ordinal(device, &ordinal, error));
    if (lease->flags & ~WFS_ATTACH_COPY_ON_WRITE)
        return wfs_fail(error, EINVAL, "%s: unknown flags %#x", function, lease->flags);
    if (lease->flags && ordinal >= 0)
        return wfs_fail(error, EINVAL, "only a copy on cpu can be mapped copy-on-write");
    return wfs_device_parse(device, &lease->device, error);
}

wfs_lease *wfs_lease_new(const char *function, const char *device, unsigned flags, wfs_error *error)
{
    WFS_AUTOPTR(wfs_lease) lease = malloc(sizeof(*lease));
    if (!lease)
        return wfs_fail_memory_null(error);
    *lease = (wfs_lease){WFS_NO_ANSWER, .flags = flags, .owner = getpid()};
    return check(lease, function, device, error) < 0 ? NULL : WFS_STEAL(lease);
}

static int fail_mapping(wfs_error *error)
{
    return wfs_fail(error, errno, "the resident copy cannot be mapped: %m");
}

int wfs_lease_reserve(wfs_lease *lease, uint64_t size, wfs_error *error)
{
    lease->size = size;
    if (lease->device.type != WFS_DEVICE_CPU)
        return wfs_gpu_reserve(&lease->device, size, &lease->block, error);
    void *room = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return fail_mapping(error);
    lease->mapping = room;
    return 0;
}

/* Private even when read-only, since kernels before 6.7 refuse to share a sealed memfd. */
static int map_for_good(const wfs_lease *lease, uint64_t at, wfs_chunk chunk, wfs_error *error)
{
    int protection = lease->flags & WFS_ATTACH_COPY_ON_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    if (mmap(lease->mapping + at, chunk.size, protection, MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED,
             chunk.fd, 0) == MAP_FAILED)
        return fail_mapping(error);
    return 0;
}

static int map_to_fill(wfs_lease *lease, wfs_chunk chunk, wfs_error *error)
{
    char *at = lease->mapping + lease->mapped;
    WFS_AUTOCLOSE int own = fcntl(chunk.fd, F_DUPFD_CLOEXEC, 0);
    if (own < 0 ||
        mmap(at, chunk.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, own, 0) == MAP_FAILED)
        return fail_mapping(error);
    /* A child that could write to it would keep it from being sealed. */
    madvise(at, chunk.size, MADV_DONTFORK);
    madvise(at, chunk.size, MADV_HUGEPAGE);
    if (!WFS_APPEND(lease->chunks, lease->chunk_count, (wfs_chunk){own, chunk.size}))
        return wfs_fail_memory(error);
    return wfs_no_fork_add(wfs_steal_fd(&own)) ? 0 : wfs_fail_memory(error);
}

int wfs_lease_extend(wfs_lease *lease, int fd, uint64_t size, wfs_error *error)
{
    if (fd < 0)
        return wfs_fail(error, EMFILE, "there was no room for the resident copy's descriptor");
    if (!size || !wfs_within(lease->mapped, size, lease->size))
        return wfs_fail(error, EPROTO, "the service's chunks do not fit the resident copy");
    wfs_chunk chunk = {fd, size};
    if (!lease->mapping)
        WFS_TRY(wfs_gpu_import(&lease->block, fd, size, lease->builds, error));
    else if (lease->builds)
        WFS_TRY(map_to_fill(lease, chunk, error));
    else
        WFS_TRY(map_for_good(lease, lease->mapped, chunk, error));
    lease->mapped += size;
    return 0;
}

static void close_chunks(wfs_lease *lease)
{
    while (lease->chunk_count)
        wfs_no_fork_close(lease->chunks[--lease->chunk_count].fd);
}

int wfs_lease_settle(wfs_lease *lease, wfs_error *error)
{
    if (!lease->mapping)
        return wfs_gpu_protect(&lease->block, lease->builds, error);
    uint64_t at = 0;
    for (size_t i = 0; i < lease->chunk_count; at += lease->chunks[i++].size)
        WFS_TRY(map_for_good(lease, at, lease->chunks[i], error));
    close_chunks(lease);
    return 0;
}

void wfs_lease_share_with_children(const wfs_lease *lease)
{
    if (lease->device.type == WFS_DEVICE_CPU)
        wfs_no_fork_remove(lease->answer.socket);
}

void wfs_lease_give_up(wfs_lease *lease)
{
    if (lease->builds && lease->owner == getpid())
        shutdown(lease->answer.socket, SHUT_RDWR);
    lease->builds = false;
}

void *wfs_lease_data(const wfs_lease *lease)
{
    return lease->mapping ? lease->mapping : wfs_pointer(lease->block.address);
}

uint64_t wfs_lease_size(const wfs_lease *lease)
{
    return lease->size;
}

void wfs_lease_release(wfs_lease *lease)
{
    if (!lease)
        return;
    /* A child has a hole where its parent fills chunks, and may have mapped something else there.
     */
    bool has_hole = lease->chunk_count && lease->owner != getpid();
    if (lease->mapping && !has_hole)
        munmap(lease->mapping, lease->size);
    wfs_gpu_block_clear(&lease->block);
    /* A child that is being spawned has the connection until its exec. */
    if (lease->owner == getpid() && (lease->builds || lease->device.type != WFS_DEVICE_CPU))
        shutdown(lease->answer.socket, SHUT_RDWR);
    wfs_answer_clear(&lease->answer);
    close_chunks(lease);
    wfs_manifest_unref(lease->manifest);
    free(lease->chunks);
    free(lease->note);
    free(lease);
}

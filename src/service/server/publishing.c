#include "service/server/publishing.h"

#include <fcntl.h>
#include <poll.h>

#include "base/size.h"
#include "os/socket.h"
#include "service/resident/reservation.h"

/* The builder lets go of its own tensors as it fills each chunk, so a chunk is what publishing
 * costs beyond the model. Each is a descriptor, and a mapping for every process to make. */
#define MIN_CHUNK (64 * WFS_MIB)
#define MAX_CHUNKS 64
#define SEALS (F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW)

/* The lease keeps the copy. Nobody but its builder changes that before it is ready. */
typedef struct claimant {
    wfs_exchange *exchange;
    wfs_resident *copy;
    bool builds;
    const wfs_progress_hook *progress;
    uint64_t given; /* bytes, in `sent` chunks */
    size_t sent;
} claimant;

static int reply(const claimant *c, uint64_t size, int fd, wfs_error *error)
{
    wfs_report report = {.is_final = true, .total = c->copy->total, .size = size};
    return wfs_packet_send(c->exchange->socket, &report, sizeof(report), fd) < 0
               ? wfs_fail_stopped(error)
               : 0;
}

static int set_total(const claimant *c, uint64_t total, uint64_t granule, wfs_error *error)
{
    wfs_resident *copy = c->copy;
    if (!total || total > INT64_MAX / 2)
        return wfs_fail(error, EINVAL, "a published copy cannot have %ju bytes", (uintmax_t)total);
    WFS_LOCK(&copy->table->lock);
    copy->total = wfs_round_up(total, granule);
    copy->chunk_size = wfs_round_up(wfs_max(wfs_divide_up(total, MAX_CHUNKS), MIN_CHUNK), granule);
    return 0;
}

static int grow(const claimant *c, uint64_t total, wfs_error *error)
{
    wfs_resident *copy = c->copy;
    wfs_memory memory;
    WFS_TRY(copy->backend->memory(copy->backend, &memory, c->progress, error));
    if (!copy->total)
        WFS_TRY(set_total(c, total, memory.granule, error));
    uint64_t size = wfs_min(copy->chunk_size, copy->total - copy->size);
    if (!size)
        return 0;
    WFS_TRY(wfs_reservation_enlarge(copy, size, &memory, c->progress, error));
    WFS_AUTO(wfs_transfer) zeros = {.stays_writable = true};
    WFS_AUTOCLOSE int fd = copy->backend->load(copy->backend, &zeros, size, -1, c->progress, error);
    WFS_TRY(fd);
    WFS_LOCK(&copy->table->lock);
    if (!WFS_APPEND(copy->chunks, copy->chunk_count, fd))
        return wfs_fail_memory(error);
    wfs_steal_fd(&fd);
    copy->loaded = copy->size;
    return 0;
}

static int give_chunk(claimant *c, uint64_t total, wfs_error *error)
{
    const wfs_resident *copy = c->copy;
    if (c->builds)
        WFS_TRY(grow(c, total, error));
    if (c->sent == copy->chunk_count)
        return wfs_fail(error, EINVAL, "the copy has no more than %ju bytes", (uintmax_t)c->given);
    uint64_t size = wfs_min(copy->chunk_size, copy->size - c->given);
    c->given += size;
    return reply(c, size, copy->chunks[c->sent++], error);
}

static int commit(const claimant *c, int *note, wfs_error *error)
{
    wfs_resident *copy = c->copy;
    struct stat status;
    int seals = fcntl(*note, F_GET_SEALS);
    if (seals < 0 || (seals & SEALS) != SEALS || fstat(*note, &status) < 0 ||
        (uint64_t)status.st_size > WFS_MAX_NOTE)
        return wfs_fail(error, EINVAL, "the note is no sealed memfd, or is too long");
    if (!copy->total || copy->loaded != copy->total)
        return wfs_fail(error, EINVAL, "the copy has not been grown to its whole size");
    for (size_t i = 0; copy->device.type == WFS_DEVICE_CPU && i < copy->chunk_count; i++)
        if (fcntl(copy->chunks[i], F_ADD_SEALS, SEALS) < 0)
            return wfs_fail(error, errno, "cannot seal the shared memory: %m");
    WFS_LOCK(&copy->table->lock);
    copy->fds[0] = c->exchange->lease->fd = wfs_steal_fd(note);
    wfs_resident_set_ready(copy);
    return 0;
}

static int converse(claimant *c, wfs_error *error)
{
    int socket = c->exchange->socket;
    WFS_TRY(reply(c, 0, -1, error));
    for (;;) {
        wfs_claim_step step;
        WFS_AUTOCLOSE int note = -1;
        /* The socket's timeout is too short for loading a model. */
        while (poll(&(struct pollfd){socket, POLLIN}, 1, -1) < 0)
            continue;
        if (wfs_packet_receive(socket, &step, sizeof(step), &note) < 0)
            return wfs_fail_stopped(error);
        if (step.is_last)
            return c->builds ? commit(c, &note, error) : 0;
        WFS_TRY(give_chunk(c, step.total, error));
    }
}

int wfs_publishing_answer(wfs_residents *table, wfs_attachment *claim, wfs_exchange *exchange,
                          const wfs_progress_hook *progress, wfs_error *error)
{
    claim->socket = exchange->socket;
    claim->pid = wfs_socket_peer(exchange->socket).pid;
    WFS_TRY(wfs_residents_attach(table, claim, progress, error));
    exchange->lease = claim->lease;
    claimant c = {exchange, claim->lease->copy, claim->builds, progress};
    int result = converse(&c, error);
    if (result < 0)
        wfs_lease_end(table, WFS_STEAL(exchange->lease));
    return result;
}

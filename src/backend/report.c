#include "backend/report.h"

#include <poll.h>

#include "base/clock.h"
#include "os/socket.h"

/* A peer that does not read gets no reports, so there is always room for the final one. */
int wfs_report_progress(void *socket, uint64_t done, uint64_t total)
{
    struct pollfd peer = {*(int *)socket, POLLOUT | POLLRDHUP};
    poll(&peer, 1, 0);
    if (peer.revents != POLLOUT)
        return peer.revents != 0;
    wfs_report report = {.done = done, .total = total};
    return wfs_packet_send(peer.fd, &report, sizeof(report), -1) < 0;
}

static bool is_stopped(const wfs_waiter *waiter)
{
    return wfs_progress_stops(waiter->progress, waiter->report->done, waiter->report->total);
}

int wfs_await_packet(const wfs_waiter *waiter, void *packet, size_t size)
{
    struct pollfd peer = {waiter->socket, POLLIN};
    double deadline = wfs_now() + waiter->max_silence;
    while (poll(&peer, 1, (int)(WFS_PROGRESS_PERIOD * 1e3)) <= 0) {
        if (is_stopped(waiter))
            return -ECANCELED;
        /* The hook, or a suspension of this process, may have taken the time. */
        if (waiter->max_silence > 0 && wfs_now() > deadline && poll(&peer, 1, 0) == 0)
            return -ETIMEDOUT;
    }
    wfs_cleanup_close(waiter->fd);
    return wfs_packet_receive(waiter->socket, packet, size, waiter->fd);
}

int wfs_await_final_report(const wfs_waiter *waiter)
{
    for (;;) {
        WFS_TRY(wfs_await_packet(waiter, waiter->report, sizeof(*waiter->report)));
        if (waiter->report->is_final)
            return 0;
        if (is_stopped(waiter))
            return -ECANCELED;
    }
}

/* How long work on the other end of a socket is followed, be that a service's or a GPU worker's.
 *
 * The one who works sends reports of its progress, and then a final one with the result. The one
 * who waits stops the work by shutting its own direction of the socket down, or by closing it. */
#pragma once

#include <weightfs/ioctl.h>

#include "layout/transfer.h"

typedef struct wfs_report {
    uint64_t is_final;
    uint64_t done;
    uint64_t total;
    uint64_t size;   /* from a service: bytes to map, freed, or of the JSON */
    wfs_error error; /* its code is 0 for success */
    uint8_t token[WFS_TOKEN_SIZE];
} wfs_report;

/* The progress hook of the one who works, for the int at SOCKET. */
int wfs_report_progress(void *socket, uint64_t done, uint64_t total);

typedef struct wfs_waiter {
    int socket;
    double max_silence;                /* seconds; 0 for no limit */
    const wfs_progress_hook *progress; /* or NULL */
    wfs_report *report;                /* the latest, which the hook is told of */
    int *fd;                           /* that came with the latest packet, or -1 */
} wfs_waiter;

/* Both give -ECANCELED if the hook stops them, -ETIMEDOUT, or what wfs_packet_receive gives. The
 * first is for any packet. The second returns 0 with the final report, whatever its error. */
int wfs_await_packet(const wfs_waiter *waiter, void *packet, size_t size);
int wfs_await_final_report(const wfs_waiter *waiter);

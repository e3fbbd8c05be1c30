/* Talking to the user's own service. */
#pragma once

#include "base/text.h"
#include "service/protocol/protocol.h"

/* Start from WFS_NO_ANSWER. A forked child does not keep the socket. */
typedef struct wfs_answer {
    int socket; /* the lease, after WFS_ASK_ATTACH; -1 if no service is running */
    int fd;
    uint64_t size;
    uint64_t total;
    char address[PATH_MAX]; /* the caller may set it, to ask a mount's service instead */
} wfs_answer;

#define WFS_NO_ANSWER ((wfs_answer){-1, -1})

void wfs_answer_clear(wfs_answer *answer);
/* Gives the answer a socket that is not connected yet, and gives up after so many SECONDS. */
int wfs_answer_open(wfs_answer *answer, time_t seconds, wfs_error *error);

/* Sends REQUEST under NAME, with LAYOUT unless that is NULL, and waits. Asking for a copy starts
 * a service if none is running; the others then succeed, and do nothing. */
int wfs_service_ask(wfs_service_request *request, const char *name, const wfs_layout *layout,
                    const wfs_progress_hook *progress, wfs_answer *answer, wfs_error *error);
/* Appends the service's status to JSON; nothing if none is running. */
int wfs_service_describe(wfs_answer *answer, wfs_text *json, wfs_error *error);
/* Takes the next step of a claim, with FD unless that is -1. */
int wfs_service_step(wfs_answer *answer, wfs_claim_step step, int fd, wfs_error *error);

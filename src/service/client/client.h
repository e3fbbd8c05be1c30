/* Asking a service over its socket, and starting the user's own when a copy is wanted. */
#pragma once

#include "base/text.h"
#include "service/protocol/protocol.h"

/* Start from WFS_NO_ANSWER. It owns both descriptors. A forked child does not keep the socket. */
typedef struct wfs_answer {
    int socket;             /* the lease, after WFS_ASK_ATTACH; -1 if no service is running */
    int fd;                 /* that came with the report */
    wfs_report report;      /* the latest */
    bool is_unavailable;    /* the failure is that no service of ours can be had there */
    char address[PATH_MAX]; /* the caller may set it, to ask another than the user's service */
} wfs_answer;

#define WFS_NO_ANSWER ((wfs_answer){-1, -1})

void wfs_answer_clear(wfs_answer *answer);
/* Gives the answer a socket that is not connected yet, and gives up after so many SECONDS. */
int wfs_answer_open(wfs_answer *answer, time_t seconds, wfs_error *error);
/* Appends to TEXT the bytes of the descriptor that came with the answer. */
int wfs_answer_read(const wfs_answer *answer, wfs_text *text, wfs_error *error);

/* Labels REQUEST with the absolute PATH, and the volume that it lies in. */
int wfs_request_set_path(wfs_service_request *request, const char *path, wfs_error *error);

/* All of it is borrowed. */
typedef struct wfs_question {
    wfs_service_request *request;
    const wfs_layout *layout;          /* or NULL */
    const wfs_progress_hook *progress; /* or NULL */
    int counters_fd;                   /* for WFS_ASK_AS_MOUNT */
} wfs_question;

/* Waits for the final report. Asking the user's service for a copy starts it if it is not running;
 * the other requests then succeed, and do nothing. */
int wfs_service_ask(const wfs_question *question, wfs_answer *answer, wfs_error *error);
/* Takes the next step of a claim, with FD unless that is -1. */
int wfs_service_step(wfs_answer *answer, wfs_claim_step step, int fd, wfs_error *error);

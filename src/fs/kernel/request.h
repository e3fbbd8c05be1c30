/* The kernel's requests that are being worked on, and giving up on those whose source stalls.
 *
 * Once the daemon has read a request, not even SIGKILL ends its caller's wait; only a reply does. A
 * thread that is stuck in a source cannot reply, so the watchdog does, with EINTR, when the caller
 * is being told to end. The thread finds that out when it claims the reply. It keeps references to
 * the node and the handle, since the kernel may let go of both in the meantime.
 *
 * Other signals interrupt nothing: programs do not expect EINTR from a file, and in a page fault it
 * would become SIGBUS. */
#pragma once

#include <fuse_lowlevel.h>
#include <sys/queue.h>

#include "base/cleanup.h"

/* Seconds between the looks of a request that waits for a stalled source. */
#define WFS_POLL_PERIOD 0.05

typedef struct wfs_request {
    LIST_ENTRY(wfs_request) link;
    struct wfs_requests *list;
    struct wfs_mount *mount;
    struct wfs_node *node;
    struct wfs_handle *handle; /* or NULL */
    /* Requests with the same subject wait for the same thing. */
    uint64_t subject;
    /* A GPU may write to the caller's memory until the reply, so only a dying caller is let go. */
    bool writes_to_caller;
    /* Its thread looks out for interrupts, and is given a moment to tidy up and reply by itself. */
    bool stops_itself;
    double due_since;
    uid_t uid;
    pid_t pid;
    double started;
    fuse_req_t kernel; /* NULL once it is claimed or given up; under the list's lock */
    bool is_given_up;
} wfs_request;

/* Zero, with the first three members set, is an empty list. */
typedef struct wfs_requests {
    const atomic_bool *is_stopping; /* the daemon */
    pthread_mutex_t lock;
    pthread_cond_t interrupted; /* wakes the watchdog */
    LIST_HEAD(, wfs_request) all;
    size_t given_up;
} wfs_requests;

/* Puts REQUEST, which has its subject, on the list. If many threads are stuck on that subject, this
 * waits for one to return; -EINTR if it is given up meanwhile. It is to leave even then. */
int wfs_request_enter(wfs_request *request, wfs_requests *requests, fuse_req_t kernel);
/* What to reply to, or NULL if the request was given up. */
fuse_req_t wfs_request_claim(wfs_request *request);
void wfs_request_leave(wfs_request *request);

/* Whether nobody waits for the result any more, or the daemon is ending. It is an interrupt hook.
 */
bool wfs_request_is_unwanted(void *context);
/* The same, or any signal has reached the caller. */
bool wfs_request_is_interrupted(const wfs_request *request);

/* The watchdog's turn: waits for an interrupt or SECONDS, and gives up what is due. */
void wfs_requests_watch(wfs_requests *requests, double seconds);

#include "fs/kernel/request.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "format/files/dirent.h"

/* Threads that may be stuck on one subject with nobody waiting for them. Without a bound, a client
 * that is killed and started again for as long as the stall lasts would use up the threads. */
#define MAX_STUCK 32

#define SIGNAL_BIT(number) ((uint64_t)1 << ((number)-1))
#define ENDING_SIGNALS                                                                             \
    (SIGNAL_BIT(SIGINT) | SIGNAL_BIT(SIGTERM) | SIGNAL_BIT(SIGHUP) | SIGNAL_BIT(SIGQUIT))

/* libfuse holds a lock of the request here, so the list's is not taken. The watchdog's period makes
 * up for a signal that is missed. */
static void wake_watchdog(fuse_req_t kernel, void *requests)
{
    pthread_cond_signal(&((wfs_requests *)requests)->interrupted);
}

static bool may_proceed(const wfs_request *request)
{
    wfs_requests *requests = request->list;
    WFS_LOCK(&requests->lock);
    if (requests->given_up < MAX_STUCK)
        return true;
    size_t stuck = 0;
    for (const wfs_request *other = LIST_FIRST(&requests->all); other;
         other = LIST_NEXT(other, link))
        stuck += other->is_given_up && other->subject == request->subject;
    return stuck < MAX_STUCK;
}

static void enlist(wfs_request *request)
{
    wfs_requests *requests = request->list;
    fuse_req_interrupt_func(request->kernel, wake_watchdog, requests);
    WFS_LOCK(&requests->lock);
    LIST_INSERT_HEAD(&requests->all, request, link);
    if (fuse_req_interrupted(request->kernel))
        pthread_cond_signal(&requests->interrupted);
}

int wfs_request_enter(wfs_request *request, wfs_requests *requests, fuse_req_t kernel)
{
    request->list = requests;
    request->kernel = kernel;
    request->uid = fuse_req_ctx(kernel)->uid;
    request->pid = fuse_req_ctx(kernel)->pid;
    request->started = wfs_now();
    enlist(request);
    while (!may_proceed(request)) {
        if (wfs_request_is_unwanted(request))
            return -EINTR;
        wfs_sleep(WFS_POLL_PERIOD);
    }
    return 0;
}

fuse_req_t wfs_request_claim(wfs_request *request)
{
    WFS_LOCK(&request->list->lock);
    return WFS_STEAL(request->kernel);
}

void wfs_request_leave(wfs_request *request)
{
    wfs_requests *requests = request->list;
    WFS_LOCK(&requests->lock);
    LIST_REMOVE(request, link);
    requests->given_up -= request->is_given_up;
}

bool wfs_request_is_unwanted(void *context)
{
    const wfs_request *request = context;
    WFS_LOCK(&request->list->lock);
    return request->is_given_up || *request->list->is_stopping;
}

bool wfs_request_is_interrupted(const wfs_request *request)
{
    WFS_LOCK(&request->list->lock);
    return !request->kernel || *request->list->is_stopping || fuse_req_interrupted(request->kernel);
}

/* The signals that wait for a thread; false if it is hidden from us. */
static bool pending_signals(pid_t thread, uint64_t *pending)
{
    char line[256];
    snprintf(line, sizeof(line), "/proc/%d/status", thread);
    FILE *status = thread > 0 ? fopen(line, "re") : NULL;
    if (!status)
        return false;
    *pending = 0;
    while (fgets(line, sizeof(line), status)) {
        if (strncmp(line, "SigPnd:", 7) == 0 || strncmp(line, "ShdPnd:", 7) == 0)
            *pending |= strtoull(line + 7, NULL, 16);
        if (strncmp(line, "SigBlk:", 7) == 0)
            *pending &= ~strtoull(line + 7, NULL, 16);
    }
    fclose(status);
    return true;
}

/* Reading ahead is never interrupted, so the caller's own state is looked at. After EINTR for that,
 * the kernel asks again for the one page that a reader still waits for, and can then interrupt. */
static bool is_due(const wfs_request *request)
{
    bool interrupted = fuse_req_interrupted(request->kernel);
    bool is_stalled = wfs_now() - request->started >= WFS_PATIENCE;
    if (!interrupted && !is_stalled)
        return false;
    uint64_t pending = interrupted ? ENDING_SIGNALS : 0;
    bool is_gone = !pending_signals(request->pid, &pending) && request->pid > 0 &&
                   kill(request->pid, 0) < 0 && errno == ESRCH;
    /* The kernel turns every signal that is fatal into SIGKILL. */
    return is_gone || pending & SIGNAL_BIT(SIGKILL) ||
           (pending & ENDING_SIGNALS && is_stalled && !request->writes_to_caller);
}

void wfs_requests_watch(wfs_requests *requests, double seconds)
{
    WFS_LOCK(&requests->lock);
    wfs_wait_until(&requests->interrupted, &requests->lock, wfs_now() + seconds);
    for (wfs_request *r = LIST_FIRST(&requests->all); r; r = LIST_NEXT(r, link)) {
        if (!r->kernel || !is_due(r))
            continue;
        if (r->due_since == 0)
            r->due_since = wfs_now();
        if (!r->stops_itself || wfs_now() - r->due_since >= WFS_PATIENCE) {
            fuse_reply_err(WFS_STEAL(r->kernel), EINTR);
            r->is_given_up = true;
            requests->given_up++;
        }
    }
}

/* A mount without options for a service leaves its resident copies to the user's service, so that
 * a file is resident once however it is reached.
 *
 * Its names there are absolute, and lie in a volume of their own, by which the service picks what
 * the mount's status lists and what evicting all of it drops. The service forgets those names when
 * the lock on the counters goes, which it does however the daemon ends.
 *
 * Where the user's service cannot be had, or may not open as many files as a checkpoint has, that
 * request ends the delegation for good. Only `is_active` changes after opening, so there is no
 * lock. */
#pragma once

#include "service/client/client.h"

/* Zero delegates nothing, and may be cleared. */
typedef struct wfs_delegation {
    atomic_bool is_active;
    uint64_t volume;
    char *prefix; /* of its names */
    int counters_fd;
    wfs_counters *counters;
} wfs_delegation;

typedef enum wfs_delegated {
    WFS_DELEGATED,     /* the user's service has answered */
    WFS_NOT_DELEGATED, /* the mount's own is to answer */
} wfs_delegated;

int wfs_delegation_open(wfs_delegation *delegation, const char *mountpoint, wfs_error *error);
void wfs_delegation_clear(wfs_delegation *delegation);

/* The name in the question's request is relative to the mount's tensors/. Returns a wfs_delegated,
 * or a negated errno. */
int wfs_delegation_ask(wfs_delegation *delegation, wfs_question question, wfs_answer *answer,
                       wfs_error *error);

/* What the user's service says of a mount. Zero may be cleared, and says nothing. */
typedef struct wfs_delegated_status {
    char address[PATH_MAX];  /* empty if the mount keeps its copies itself */
    wfs_service_state state; /* its pid is 0 if no service has answered */
    wfs_counters counters;   /* of every service that the mount has had */
    wfs_text copies;         /* a JSON array */
    wfs_error problem;       /* why the service, which runs, has not answered; else its code is 0 */
} wfs_delegated_status;

/* Starts no service. */
int wfs_delegation_look(wfs_delegation *delegation, const wfs_progress_hook *progress,
                        wfs_delegated_status *status);
void wfs_delegated_status_clear(wfs_delegated_status *status);

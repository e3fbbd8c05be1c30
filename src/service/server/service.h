/* The service: devices, the resident copies on them, and the socket that hands those out. */
#pragma once

#include "service/client/delegation.h"
#include "service/server/server.h"

/* A mount, or the process that is nothing but a service. */
typedef struct wfs_service_owner {
    bool (*gives_way)(void *context); /* as for the server */
    void (*describe)(void *context, wfs_text *json);
    void *context;
    /* May change what a client is told of a failure. May be NULL. */
    void (*revise_failure)(void *context, const wfs_exchange *exchange, wfs_error *error);
} wfs_service_owner;

/* Zero may be cleared. */
typedef struct wfs_service {
    wfs_devices devices;
    wfs_residents table;
    wfs_service_owner owner;
    wfs_server *server;        /* the owner stores and closes it */
    wfs_delegation delegation; /* of a mount, which opens it */
} wfs_service;

int wfs_service_open(wfs_service *service, const wfs_settings *settings, wfs_service_owner owner,
                     wfs_error *error);
wfs_server *wfs_service_listen(wfs_service *service, const char *path, mode_t mode,
                               wfs_error *error);
/* Takes a mount's request, for the user UID, to whichever service has its copies: the user's, or
 * this one. LAYOUT may be NULL, and may be emptied. The answer's address is set only if it was the
 * user's service. */
int wfs_service_ask_for_mount(wfs_service *service, wfs_service_request *request,
                              wfs_layout *layout, uid_t uid, const wfs_progress_hook *progress,
                              wfs_answer *answer, wfs_error *error);
/* The server is closed, and no lease is left. */
void wfs_service_clear(wfs_service *service);

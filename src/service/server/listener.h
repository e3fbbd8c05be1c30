/* A listening socket, and its claim to a path. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

#include "base/error.h"

/* In place of a token: asks a daemon to give up the path, which it agrees to with ESHUTDOWN. */
#define WFS_SUCCESSION "successor"

/* Start with `fd` at -1. */
typedef struct wfs_listener {
    int fd;
    char *path;
    struct stat bound;
} wfs_listener;

/* EADDRINUSE if another daemon answers at PATH and does not give way. */
int wfs_listener_open(wfs_listener *listener, const char *path, mode_t mode, wfs_error *error);
/* Whether the path still leads here. */
bool wfs_listener_is_reachable(const wfs_listener *listener);
/* Removes the socket's name, unless another daemon has taken that. */
void wfs_listener_unlink(const wfs_listener *listener);
void wfs_listener_clear(wfs_listener *listener);

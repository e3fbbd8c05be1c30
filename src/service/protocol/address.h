/* Where sockets are, as daemons and clients both work it out. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "base/error.h"

/* Makes and finds this user's directory for sockets: under RUNTIME if that will do, else in /tmp.
 */
int wfs_socket_directory(const char *runtime, char path[PATH_MAX], wfs_error *error);
/* The absolute path of the user's service. GIVEN is a path, a directory, or NULL for
 * WEIGHTFS_SOCKET and then the default. */
int wfs_service_address(const char *given, char path[PATH_MAX], wfs_error *error);
/* WEIGHTFS_SOCKET, or NULL if that is unset or empty. */
const char *wfs_socket_setting(void);

/* A service that is started by hand leaves a file beside its socket, which outlives it, so that
 * none that starts on demand takes its place while it restarts. */
#define WFS_RESERVATION_SUFFIX ".reserved"
int wfs_address_reserve(const char *path, wfs_error *error);
bool wfs_address_is_reserved(const char *path);

/* Where sockets are, as daemons and clients both work it out. */
#pragma once

#include <limits.h>

#include "base/error.h"

/* Makes and finds this user's directory for sockets: under RUNTIME if that will do, else in /tmp.
 */
int wfs_socket_directory(const char *runtime, char path[PATH_MAX], wfs_error *error);
/* The absolute path of the user's service. GIVEN is a path, a directory, or NULL for
 * WEIGHTFS_SOCKET and then the default. */
int wfs_service_address(const char *given, char path[PATH_MAX], wfs_error *error);

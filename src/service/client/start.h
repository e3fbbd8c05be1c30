/* Starting the user's service. */
#pragma once

#include "base/error.h"

/* Returns once one listens at ADDRESS. It is no child of this process, and has none of its files.
 */
int wfs_start_service(const char *address, wfs_error *error);

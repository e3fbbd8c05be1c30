/* Running a profile's credential_process. */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* Runs COMMAND in the shell, and collects up to 64 KiB of its output. It is killed after TIMEOUT
 * seconds, or if the thread is interrupted. Messages say NAME, and show neither the command nor its
 * output. */
int wfs_run_credential_process(const char *command, double timeout, const char *name,
                               wfs_text *output, wfs_error *error);

/* The process that says, for `run -v`, what became of the program's copies.
 *
 * The program takes over weightfsctl's own process, so its pid, parent, signals and job control are
 * what they would have been. The reporter is no child of it, and has a session of its own. It
 * writes when the program is about to exit (preload/ending.c), or else as soon as that has ended.
 */
#pragma once

#include "base/error.h"

/* Starts it for the calling process, and puts the run stats's name into the environment. */
int wfs_reporter_start(wfs_error *error);

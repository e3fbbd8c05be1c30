/* Files that appear together and whole, or not at all.
 *
 * They have no name while they are written, so nothing is left however the process ends. Where the
 * file system cannot do that, they have hidden names, which only SIGKILL leaves behind. One set at
 * a time in a process. */
#pragma once

#include "core/source.h"

typedef struct wfs_output {
    char *path;
    char *hidden; /* its name until then, or NULL */
    int fd;
    bool is_published;
} wfs_output;

/* Zero has no files. */
typedef struct wfs_outputs {
    bool may_replace;
    wfs_output *files;
    size_t count;
} wfs_outputs;

/* Discards those that are not committed. */
void wfs_outputs_clear(wfs_outputs *outputs);
/* Fails if PATH exists and may not be replaced. */
int wfs_outputs_check(const wfs_outputs *outputs, const char *path, wfs_error *error);
/* Starts the file PATH, with room for SIZE bytes, as the last of `files`. */
int wfs_outputs_add(wfs_outputs *outputs, const char *path, uint64_t size, wfs_error *error);
int wfs_output_write(const wfs_output *output, uint64_t offset, const void *bytes, size_t length,
                     wfs_error *error);
/* Gives them their names, in order. */
int wfs_outputs_commit(wfs_outputs *outputs, wfs_error *error);

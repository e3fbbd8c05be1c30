/* Files that appear together and whole, or not at all.
 *
 * They have no name while they are written, so nothing is left however the process ends. Where the
 * file system cannot do that, they have hidden names, which only SIGKILL leaves behind. One set at
 * a time in a process. */
#pragma once

#include "core/layout.h"
#include "ctl/jobs.h"

typedef struct wfs_output {
    char *path;
    char *hidden; /* its name until then, or NULL */
    int fd;
    bool is_published;
} wfs_output;

/* Zero has no files. */
typedef struct wfs_outputs {
    bool may_replace;
    const char *staging; /* the directory that they wait in; NULL for each one's own */
    struct wfs_new_directory {
        char *path;
        mode_t mode;
    } * directories;
    size_t directory_count;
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
/* Writes LAYOUT into OUTPUT, and adds its length to the progress of JOBS. */
int wfs_output_fill(const wfs_output *output, const wfs_layout *layout, wfs_jobs *jobs,
                    wfs_error *error);
/* A directory to make at the commit. Takes over PATH, which is NULL if memory ran out. */
int wfs_outputs_add_directory(wfs_outputs *outputs, char *path, mode_t mode, wfs_error *error);
/* Gives them their names, in order. */
int wfs_outputs_commit(wfs_outputs *outputs, wfs_error *error);

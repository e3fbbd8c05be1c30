/* Files that appear together and whole, or not at all.
 *
 * They have no name while they are written, so nothing is left however the process ends. Where the
 * file system cannot do that, they have hidden names, which only SIGKILL leaves behind. One set at
 * a time in a process.
 *
 * A commit takes these steps, and each is on the disk before the next begins: the data; the new
 * directories; every name but the last; the last name, which is an index if there is one; and the
 * removal of what the set supersedes. So a power cut leaves no name without its data, never old and
 * new files mixed under one set's names, and one of the two sets whole, if only under hidden names.
 */
#pragma once

#include "ctl/jobs.h"
#include "layout/layout.h"

typedef struct wfs_output {
    char *path;
    char *hidden; /* its name until then, or NULL */
    char *old;    /* where the file that it replaces waits meanwhile, or NULL */
    int fd;
    mode_t later_mode; /* to be set once it has its name, or 0 */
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
    size_t directories_made;
    char **stale;
    size_t stale_count;
    mode_t umask;
    wfs_output *files;
    size_t count;
} wfs_outputs;

/* Discards those that are not committed. */
void wfs_outputs_clear(wfs_outputs *outputs);
/* Fails if PATH exists and may not be replaced. */
int wfs_outputs_check(const wfs_outputs *outputs, const char *path, wfs_error *error);
/* Starts the file PATH, with room for SIZE bytes, as the last of `files`. It gets MODE less the
 * umask, and never has more. */
int wfs_outputs_add_file(wfs_outputs *outputs, const char *path, uint64_t size, mode_t mode,
                         wfs_error *error);
/* The same for another name of file NUMBER. Adds nothing where the file system has no hard links.
 */
int wfs_outputs_add_link(wfs_outputs *outputs, const char *path, size_t number, bool *is_added,
                         wfs_error *error);
int wfs_output_write(const wfs_output *output, uint64_t offset, const void *bytes, size_t length,
                     wfs_error *error);
/* Writes LAYOUT into OUTPUT, and adds its length to the progress of JOBS. */
int wfs_output_fill(const wfs_output *output, const wfs_layout *layout, wfs_jobs *jobs,
                    wfs_error *error);
/* What has been written, to be read. The caller releases it. */
wfs_source *wfs_output_source(const wfs_output *output, wfs_error *error);
/* Whether NAME is of the kind that a file has while it waits. */
bool wfs_output_is_hidden(const char *name);
/* A directory to make at the commit. Takes over PATH, which is NULL if memory ran out. */
int wfs_outputs_add_directory(wfs_outputs *outputs, char *path, mode_t mode, wfs_error *error);
/* A file for the commit to remove, in the order of these calls. PATH is none of the set's own. */
int wfs_outputs_supersede(wfs_outputs *outputs, const char *path, wfs_error *error);
/* Adds the member "files": their paths. */
void wfs_outputs_json(const wfs_outputs *outputs, wfs_json *json);
/* Waits until their data is on the disk. The commit does so too. */
int wfs_outputs_sync(const wfs_outputs *outputs, wfs_error *error);
/* Gives them their names, in order. After a success, all is on the disk. */
int wfs_outputs_commit(wfs_outputs *outputs, wfs_error *error);

/* Whether a file has been written, as inotify tells it. A file's times cannot: `cp -p` puts the
 * mtime back, and a chmod, a link or a rename moves the ctime as a write does.
 *
 * A watch lasts until the file's next write, and all who begin one meanwhile get the same. Two who
 * have the same watch therefore began with the same bytes. It keeps no descriptor of the file.
 *
 * Watches are reference-counted, and safe to share between threads. NULL is one that knows nothing.
 */
#pragma once

typedef struct wfs_watch wfs_watch;

typedef enum wfs_writes {
    WFS_WRITES_UNKNOWN,
    WFS_WRITES_NONE,
    WFS_WRITES_SEEN,
} wfs_writes;

/* Lets this process have watches, before it has threads. Only the daemons do: a user may have few
 * inotify instances, which a library in every process would use up. */
void wfs_watch_enable(void);

/* NULL if they are not enabled or have run out, or if another machine could write the file. */
wfs_watch *wfs_watch_begin(int fd);
wfs_watch *wfs_watch_ref(wfs_watch *watch);
void wfs_watch_unref(wfs_watch *watch);
/* What has happened to the file since the watch began. */
wfs_writes wfs_watch_writes(wfs_watch *watch);

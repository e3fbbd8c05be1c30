/* Who may read a new file that holds what other files do: only those who can read each of them. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

typedef struct wfs_audience {
    mode_t mode;
    gid_t group;       /* that the new file will have */
    bool inherits_acl; /* so the bits of its group admit others too */
} wfs_audience;

/* Everyone, for a new file in DIRECTORY. */
wfs_audience wfs_audience_in(const char *directory);
/* Shuts out those who cannot read the file PATH, of which stat has given STATUS. */
void wfs_audience_narrow(wfs_audience *audience, const char *path, const struct stat *status);

#include "ctl/write/audience.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "os/acl.h"

wfs_audience wfs_audience_in(const char *directory)
{
    struct stat status;
    wfs_audience audience = {0666, getegid()};
    if (stat(directory, &status) == 0 && status.st_mode & S_ISGID)
        audience.group = status.st_gid;
    audience.inherits_acl = getxattr(directory, "system.posix_acl_default", NULL, 0) > 0;
    return audience;
}

void wfs_audience_narrow(wfs_audience *audience, const char *path, const struct stat *status)
{
    char real[PATH_MAX];
    bool group_reads = status->st_mode & S_IRGRP;
    bool others_read = status->st_mode & S_IROTH;
    if (!realpath(path, real) || wfs_has_acl(real, status->st_mode))
        group_reads = others_read = false;
    /* Whoever is in either class of the new file may be in either class of this one. */
    if (status->st_gid != audience->group || audience->inherits_acl)
        group_reads = others_read = group_reads && others_read;
    if (!group_reads)
        audience->mode &= ~(mode_t)S_IRWXG;
    if (!others_read)
        audience->mode &= ~(mode_t)S_IRWXO;
}

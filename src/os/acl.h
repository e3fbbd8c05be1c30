/* Access control lists, as far as it takes to know that a file's mode is not the whole truth. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* Whether PATH, which is no link, has an ACL that says more than MODE does. */
bool wfs_has_acl(const char *path, mode_t mode);
/* Whether the NFSv4 ACL in these bytes names only the owner, the group and everyone, and lets each
 * read and search wherever MODE does. NFS servers make up such an ACL for every file. */
bool wfs_nfs4_acl_follows_mode(const void *bytes, size_t length, mode_t mode);

#include "os/acl.h"

#include <endian.h>
#include <errno.h>
#include <sys/xattr.h>

#include "base/size.h"
#include "base/slice.h"

/* From RFC 7530, section 6.2.1. */
#define ACE_ALLOW 0
#define ACE_DENY 1
#define ACE_INHERIT_ONLY 0x8
#define ACE_READ_DATA 0x1
#define ACE_EXECUTE 0x20

/* Several times what an ACL without named users takes. */
#define MAX_PLAIN_ACL 1024

/* An entry as XDR has it. The principal's name follows, padded to four bytes. */
typedef struct entry {
    uint32_t type;
    uint32_t flags;
    uint32_t mask;
    uint32_t name_length;
} entry;

/* The classes of a mode that a principal speaks of; 0 for a named user or group. */
static mode_t classes_of(wfs_slice principal)
{
    if (wfs_slice_is(principal, "OWNER@"))
        return 0700;
    if (wfs_slice_is(principal, "GROUP@"))
        return 0070;
    if (wfs_slice_is(principal, "EVERYONE@"))
        return 0777;
    return 0;
}

/* The first entry that speaks of a right decides it. */
bool wfs_nfs4_acl_follows_mode(const void *bytes, size_t length, mode_t mode)
{
    mode_t allowed = 0;
    mode_t decided = 0;
    for (size_t at = sizeof(uint32_t); at < length;) {
        entry e;
        if (!wfs_within(at, sizeof(e), length))
            return false;
        memcpy(&e, (const char *)bytes + at, sizeof(e));
        at += sizeof(e);
        wfs_slice principal = {(const char *)bytes + at, be32toh(e.name_length)};
        if (!wfs_within(at, principal.length, length))
            return false;
        at += wfs_round_up(principal.length, sizeof(uint32_t));
        if (be32toh(e.type) > ACE_DENY || be32toh(e.flags) & ACE_INHERIT_ONLY)
            continue;
        mode_t classes = classes_of(principal);
        if (!classes)
            return false;
        mode_t rights = 0;
        if (be32toh(e.mask) & ACE_READ_DATA)
            rights |= classes & 0444;
        if (be32toh(e.mask) & ACE_EXECUTE)
            rights |= classes & 0111;
        if (be32toh(e.type) == ACE_ALLOW)
            allowed |= rights & ~decided;
        decided |= rights;
    }
    return (mode & 0555 & ~allowed) == 0;
}

bool wfs_has_acl(const char *path, mode_t mode)
{
    if (lgetxattr(path, "system.posix_acl_access", NULL, 0) > 0)
        return true;
    char acl[MAX_PLAIN_ACL];
    ssize_t length = lgetxattr(path, "system.nfs4_acl", acl, sizeof(acl));
    if (length <= 0)
        return length < 0 && errno == ERANGE;
    return !wfs_nfs4_acl_follows_mode(acl, (size_t)length, mode);
}

/* For LD_PRELOAD: gives every file the system.nfs4_acl that an NFS server would, which lets
 * everyone read. One whose name holds "named" also has an entry that denies a user. */
#include <errno.h>
#include <string.h>
#include <sys/xattr.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved */
ssize_t lgetxattr(const char *path, const char *name, void *value, size_t size)
{
    static const char plain[] = "\0\0\0\1"
                                "\0\0\0\0\0\0\0\0\0\0\0\x21\0\0\0\x09"
                                "EVERYONE@\0\0\0";
    static const char named[] = "\0\0\0\2"
                                "\0\0\0\1\0\0\0\0\0\0\0\x21\0\0\0\x04"
                                "4002"
                                "\0\0\0\0\0\0\0\0\0\0\0\x21\0\0\0\x09"
                                "EVERYONE@\0\0\0";
    const char *acl = strstr(path, "named") ? named : plain;
    size_t length = (acl == named ? sizeof(named) : sizeof(plain)) - 1;
    if (strcmp(name, "system.nfs4_acl") != 0 || (size && size < length)) {
        errno = strcmp(name, "system.nfs4_acl") != 0 ? ENODATA : ERANGE;
        return -1;
    }
    if (size)
        memcpy(value, acl, length);
    return (ssize_t)length;
}

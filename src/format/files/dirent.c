#include "format/files/dirent.h"

#include <string.h>

#include "base/path.h"
#include "base/size.h"
#include "base/text.h"
#include "format/files/file_name.h"
#include "os/acl.h"

/* As many as the kernel follows. */
#define MAX_LINKS 40

/* A path being resolved. The kernel would follow a link into our own mount, and wait for us. */
typedef struct walk {
    char real[PATH_MAX]; /* what is resolved; "" for the root */
    char rest[PATH_MAX];
    const char *next;
    struct stat status;
    int links;
    bool guarded;
    bool guarded_above;
} walk;

static int follow_link(walk *w, size_t parent_length)
{
    char target[PATH_MAX];
    ssize_t length = readlink(w->real, target, sizeof(target));
    if (length < 0)
        return errno;
    if (++w->links > MAX_LINKS)
        return ELOOP;
    if ((size_t)length + strlen(w->next) >= sizeof(target))
        return ENAMETOOLONG;
    memcpy(target + length, w->next, strlen(w->next) + 1);
    w->next = memcpy(w->rest, target, strlen(target) + 1);
    w->real[target[0] == '/' ? 0 : parent_length] = '\0';
    return 0;
}

static int step(walk *w, const wfs_scope *scope)
{
    size_t parent_length = strlen(w->real);
    const char *name = w->next + strspn(w->next, "/");
    size_t length = strcspn(name, "/");
    w->next = name + length;
    if (length == 2 && memcmp(name, "..", 2) == 0 && parent_length) {
        *strrchr(w->real, '/') = '\0';
    } else if (length > 2 || strspn(name, ".") < length) {
        if (parent_length + 1 + length >= sizeof(w->real))
            return ENAMETOOLONG;
        w->real[parent_length] = '/';
        *(char *)mempcpy(w->real + parent_length + 1, name, length) = '\0';
    }
    if (scope->fence && strcmp(w->real, scope->fence) == 0)
        return EXDEV;
    if (lstat(w->real[0] ? w->real : "/", &w->status) < 0)
        return errno;
    if (S_ISLNK(w->status.st_mode))
        return follow_link(w, parent_length);
    return *w->next && !S_ISDIR(w->status.st_mode) ? ENOTDIR : 0;
}

/* Whether the walk stands somewhere that another user might not get through. */
static bool is_guarded(const walk *w)
{
    if (S_ISLNK(w->status.st_mode))
        return false;
    bool passable = !*w->next || (w->status.st_mode & 0111) == 0111;
    return !passable || wfs_path_within(w->real, "/proc") ||
           wfs_has_acl(w->real, w->status.st_mode);
}

/* Whoever sees a listing has been let through the shared directories above it. Those above the
 * shared tree were never asked, so they count for whatever lies outside that tree. */
static void note_guard(walk *w, const char *directory, const char *shared)
{
    if (!*w->next || !wfs_path_within(directory, w->real))
        w->guarded |= is_guarded(w);
    else if (!wfs_path_within(w->real, shared))
        w->guarded_above |= is_guarded(w);
}

static wfs_dirent look(const char *directory, const char *name, const wfs_scope *scope,
                       char real[PATH_MAX])
{
    wfs_dirent entry = {.name = name};
    if (strlen(directory) >= PATH_MAX || strlen(name) >= PATH_MAX) {
        entry.error = ENAMETOOLONG;
        return entry;
    }
    walk w;
    w.links = 0;
    w.guarded = w.guarded_above = false;
    w.next = memcpy(w.rest, name, strlen(name) + 1);
    *(char *)mempcpy(w.real, directory, directory[1] ? strlen(directory) : 0) = '\0';
    do {
        entry.error = step(&w, scope);
        if (scope->shared && !entry.error)
            note_guard(&w, directory, scope->shared);
    } while (!entry.error && *w.next);
    entry.is_link = w.links > 0;
    entry.guarded = scope->shared &&
                    (w.guarded || (w.guarded_above && !wfs_path_within(w.real, scope->shared)));
    if (entry.error)
        return entry;
    entry.stamp = wfs_stamp_of(&w.status);
    entry.mode = w.status.st_mode;
    entry.uid = w.status.st_uid;
    entry.gid = w.status.st_gid;
    if (real)
        memcpy(real, w.real[0] ? w.real : "/", wfs_max(strlen(w.real), 1) + 1);
    return entry;
}

wfs_dirent wfs_dirent_look(const char *directory, const char *name, const wfs_scope *scope,
                           char real[PATH_MAX])
{
    wfs_dirent entry = look(directory, name, scope, real);
    if (entry.error != ENOENT || !wfs_is_named_safetensors(name))
        return entry;
    WFS_AUTOFREE char *longer = wfs_format("%s" WFS_PACKED_SUFFIX, name);
    wfs_dirent packed =
        longer ? look(directory, longer, scope, real) : (wfs_dirent){.error = ENOMEM};
    packed.name = name;
    packed.is_packed = true;
    return S_ISREG(packed.mode) || packed.error == ENOMEM ||
                   (packed.is_link && !entry.is_link && packed.error)
               ? packed
               : entry;
}

char *wfs_dirent_path(const char *directory, const wfs_dirent *file)
{
    WFS_AUTOFREE char *path = wfs_path_from(directory, file->name);
    return path && file->is_packed ? wfs_format("%s" WFS_PACKED_SUFFIX, path) : WFS_STEAL(path);
}

bool wfs_dirent_equal(const wfs_dirent *a, const wfs_dirent *b)
{
    return strcmp(a->name, b->name) == 0 && wfs_stamp_equal(&a->stamp, &b->stamp) &&
           a->mode == b->mode && a->uid == b->uid && a->gid == b->gid && a->error == b->error &&
           a->guarded == b->guarded && a->is_packed == b->is_packed;
}

wfs_source *wfs_dirent_source(const char *directory, const wfs_dirent *file, wfs_error *error)
{
    WFS_AUTOFREE char *path = wfs_dirent_path(directory, file);
    if (!path)
        return wfs_fail_memory_null(error);
    char target[PATH_MAX];
    ssize_t length =
        file->error == ENOENT && file->is_link ? readlink(path, target, sizeof(target)) : -1;
    if (length >= 0)
        return wfs_fail_null(error, EIO,
                             "%s: a dangling link, whose target %.*s is missing; download it again",
                             path, (int)length, target);
    if (file->error == ENOENT)
        return wfs_fail_null(error, EIO, "%s: this shard is missing; download it again", path);
    if (file->error == WFS_PENDING)
        return wfs_fail_null(error, WFS_PENDING, "%s: it does not answer", path);
    if (file->error)
        return wfs_fail_null(error, EIO, "%s: %s", path, strerror(file->error));
    if (!S_ISREG(file->mode))
        return wfs_fail_null(error, EIO, "%s: not a regular file", path);
    wfs_source *source = wfs_source_new(path, &file->stamp);
    return source ? source : wfs_fail_memory_null(error);
}

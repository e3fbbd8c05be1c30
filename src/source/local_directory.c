#include "source/local_directory.h"

#include <dirent.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/path.h"
#include "base/size.h"
#include "os/acl.h"

WFS_DEFINE_AUTOPTR(DIR, closedir)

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

static int step(walk *w, const wfs_bounds *bounds)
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
    if (bounds->fence && strcmp(w->real, bounds->fence) == 0)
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

wfs_file_status wfs_local_look(const char *directory, const char *name, const wfs_bounds *bounds,
                               char real[PATH_MAX])
{
    wfs_file_status entry = {0};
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
        entry.error = step(&w, bounds);
        if (bounds->shared && !entry.error)
            note_guard(&w, directory, bounds->shared);
    } while (!entry.error && *w.next);
    entry.is_link = w.links > 0;
    entry.guarded = bounds->shared &&
                    (w.guarded || (w.guarded_above && !wfs_path_within(w.real, bounds->shared)));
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

int wfs_local_list(const char *directory, wfs_text *names, wfs_error *error)
{
    WFS_AUTOPTR(DIR) stream = opendir(directory);
    while (stream) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry && errno)
            break;
        if (!entry)
            return 0;
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            wfs_text_add(names, entry->d_name, strlen(entry->d_name) + 1);
    }
    return wfs_fail(error, errno, "%s: %m", directory);
}

bool wfs_local_link_target(const char *path, char target[PATH_MAX])
{
    ssize_t length = readlink(path, target, PATH_MAX - 1);
    if (length < 0)
        return false;
    target[length] = '\0';
    return true;
}

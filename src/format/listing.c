#include "format/listing.h"

#include <string.h>

#include "core/acl.h"
#include "core/path.h"
#include "core/size.h"
#include "format/probe.h"
#include "format/siblings.h"

/* As many as the kernel follows. */
#define MOST_LINKS 40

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
    if (++w->links > MOST_LINKS)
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

wfs_dirent wfs_dirent_look(const char *directory, const char *name, const wfs_scope *scope,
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

bool wfs_dirent_equal(const wfs_dirent *a, const wfs_dirent *b)
{
    return strcmp(a->name, b->name) == 0 && wfs_stamp_equal(&a->stamp, &b->stamp) &&
           a->mode == b->mode && a->uid == b->uid && a->gid == b->gid && a->error == b->error &&
           a->guarded == b->guarded;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const wfs_dirent *)a)->name, ((const wfs_dirent *)b)->name);
}

static int add_names(wfs_listing *listing, const wfs_scope *scope, wfs_error *error)
{
    const char *directory = listing->directory;
    WFS_AUTO(wfs_text) names = {0};
    WFS_TRY(scope->only ? wfs_names_related(directory, scope->only, scope->is_head, &names, error)
                        : wfs_names_read(directory, &names, error));
    const char *kept = wfs_pool_copy(&listing->pool, names.data, names.length);
    for (size_t at = 0; kept && at < names.length; at += strlen(kept + at) + 1)
        if (!WFS_APPEND(listing->entries, listing->count, (wfs_dirent){.name = kept + at}))
            kept = NULL;
    if (!kept)
        return wfs_fail_memory(error);
    size_t count = listing->count;
    if (count)
        qsort(listing->entries, count, sizeof(wfs_dirent), compare_names);
    listing->count = 0;
    for (size_t i = 0; i < count; i++)
        if (i + 1 == count || compare_names(&listing->entries[i], &listing->entries[i + 1]) != 0)
            listing->entries[listing->count++] = listing->entries[i];
    return 0;
}

static bool is_listed(const wfs_dirent *entry)
{
    bool vanished = entry->error == ENOENT && !entry->is_link;
    bool special = !entry->error && !S_ISREG(entry->mode) && !S_ISDIR(entry->mode);
    return !vanished && !special && entry->error != EXDEV;
}

int wfs_listing_read(wfs_listing *listing, const char *directory, const wfs_scope *scope,
                     wfs_error *error)
{
    listing->directory = wfs_pool_string(&listing->pool, directory);
    if (!listing->directory)
        return wfs_fail_memory(error);
    listing->self = wfs_dirent_look(directory, ".", scope, NULL);
    WFS_TRY(add_names(listing, scope, error));
    WFS_TRY(wfs_probe_entries(directory, listing->entries, listing->count, scope, error));
    size_t count = listing->count;
    listing->count = 0;
    for (size_t i = 0; i < count; i++) {
        if (listing->entries[i].error == ENOMEM)
            return wfs_fail_memory(error);
        if (is_listed(&listing->entries[i]))
            listing->entries[listing->count++] = listing->entries[i];
    }
    return 0;
}

void wfs_listing_clear(wfs_listing *listing)
{
    free(listing->entries);
    wfs_pool_clear(&listing->pool);
    *listing = (wfs_listing){0};
}

const wfs_dirent *wfs_listing_find(const wfs_listing *listing, const char *name)
{
    wfs_dirent key = {.name = name};
    return listing->count
               ? bsearch(&key, listing->entries, listing->count, sizeof(key), compare_names)
               : NULL;
}

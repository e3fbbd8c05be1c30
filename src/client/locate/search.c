/* Finding the one model below a directory that holds no checkpoint itself. */
#include <fcntl.h>
#include <string.h>

#include "base/path.h"
#include "base/text.h"
#include "client/locate/location.h"

/* Enough for a Hub cache: a repository, snapshots, a revision, and a folder in that. */
#define MAX_LEVELS 4
/* A PATH such as / is a mistake, which should be answered at once. */
#define MAX_DIRECTORIES 500
/* As many as a message has room for. */
#define MAX_LISTED 6
/* A commit's hash, with room to spare. */
#define REVISION_SIZE 128

typedef struct search {
    const char *top;
    size_t directories;
    size_t found;
    char *first;
    wfs_text names;
} search;

static void search_clear(search *self)
{
    free(self->first);
    wfs_text_clear(&self->names);
}

static void note(search *self, const char *path)
{
    if (self->found++ == 0) {
        self->first = strdup(path);
        self->names.failed |= !self->first;
    }
    const char *name = wfs_path_within(path, self->top) ? path + strlen(self->top) : path;
    wfs_text_printf(&self->names, "%s%s", self->found > 1 ? ", " : "",
                    self->found > MAX_LISTED ? "..." : name + (name != path && *name == '/'));
}

static bool read_revision(const char *path, char revision[REVISION_SIZE])
{
    WFS_AUTOCLOSE int fd = path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    ssize_t length = fd < 0 ? -1 : read(fd, revision, REVISION_SIZE - 1);
    revision[length > 0 ? length : 0] = '\0';
    revision[strcspn(revision, "\r\n")] = '\0';
    return revision[0] != '\0';
}

/* What refs/main says beside the directory SNAPSHOTS. A mount shows that file under aligned/. */
static bool main_revision(const char *snapshots, char revision[REVISION_SIZE])
{
    static const char view[] = "/tensors/";
    WFS_AUTOFREE char *beside = wfs_format("%s/../refs/main", snapshots);
    bool found = read_revision(beside, revision);
    for (const char *at = snapshots; !found && (at = strstr(at, view)); at++) {
        WFS_AUTOFREE char *path = wfs_format("%.*s/aligned/%s/../refs/main", (int)(at - snapshots),
                                             snapshots, at + strlen(view));
        found = read_revision(path, revision);
    }
    return found;
}

static void search_below(search *self, const char *directory, unsigned levels);

static void search_at(search *self, const char *path, unsigned levels)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    wfs_error error;
    int result = wfs_location_look(&location, path, &error);
    /* A broken or ambiguous model counts, so that another is never taken in its place. */
    if (result < 0 ? result != -EACCES : wfs_location_is_checkpoint(&location))
        note(self, path);
    else if (result == 0 && levels)
        search_below(self, location.path, levels);
}

static void search_below(search *self, const char *directory, unsigned levels)
{
    WFS_AUTO(wfs_listing) listing = {0};
    wfs_error error;
    if (wfs_listing_read(&listing, directory, &(wfs_scope){0}, &error) < 0)
        return;
    char revision[REVISION_SIZE];
    const wfs_dirent *only =
        wfs_has_suffix(directory, "/snapshots") && main_revision(directory, revision)
            ? wfs_listing_find(&listing, revision)
            : NULL;
    for (size_t i = 0; i < listing.count && self->found <= MAX_LISTED; i++) {
        const wfs_dirent *entry = &listing.entries[i];
        if (!wfs_is_worth_entering(&listing, entry) || entry->name[0] == '.' ||
            (only && entry != only))
            continue;
        if (++self->directories > MAX_DIRECTORIES)
            return;
        WFS_AUTOFREE char *path = wfs_path_join(directory, entry->name);
        self->names.failed |= !path;
        if (path)
            search_at(self, path, levels - 1);
    }
}

int wfs_location_find(wfs_location *location, const char *path, wfs_error *error)
{
    WFS_TRY(wfs_location_look(location, path, error));
    if (wfs_location_is_checkpoint(location))
        return 0;
    WFS_AUTO(search) below = {.top = location->path};
    search_below(&below, location->path, MAX_LEVELS);
    if (below.names.failed)
        return wfs_fail_memory(error);
    if (below.found > 1)
        return wfs_fail(error, EINVAL, "%s: it holds several models; name one of %s",
                        location->path, below.names.data);
    if (below.directories > MAX_DIRECTORIES)
        return wfs_fail(error, EINVAL, "%s: too many directories to search; name the model's own",
                        path);
    if (below.found)
        WFS_TRY(wfs_location_look(location, below.first, error));
    if (!wfs_location_is_checkpoint(location))
        return wfs_fail(error, ENOENT, "%s: it holds no checkpoint", path);
    return 0;
}

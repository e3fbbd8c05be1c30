#include "format/discover/hub.h"

#include <fcntl.h>

#include "base/slice.h"
#include "base/text.h"

bool wfs_is_hub_blobs(const wfs_listing *listing, const char *name)
{
    static const char *const repositories[] = {"models--", "datasets--", "spaces--"};
    if (strcmp(name, "blobs") != 0)
        return false;
    for (size_t i = 0; i < listing->count; i++)
        for (size_t kind = 0; kind < WFS_COUNT(repositories); kind++)
            if (wfs_slice_starts(wfs_slice_of(listing->entries[i].name), repositories[kind]))
                return true;
    return wfs_listing_find(listing, "snapshots") != NULL;
}

bool wfs_is_hub_absences(const char *path)
{
    const char *found = strstr(path, ".no_exist");
    const char *after = found ? found + strlen(".no_exist") : NULL;
    return found && (found == path || found[-1] == '/') && (*after == '\0' || *after == '/');
}

bool wfs_hub_read_revision(const char *path, char revision[WFS_REVISION_SIZE])
{
    WFS_AUTOCLOSE int fd = path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    ssize_t length = fd < 0 ? -1 : read(fd, revision, WFS_REVISION_SIZE - 1);
    revision[length > 0 ? length : 0] = '\0';
    revision[strcspn(revision, "\r\n")] = '\0';
    return revision[0] != '\0';
}

/* In the order in which huggingface_hub looks. */
static char *cache_directory(void)
{
    static const char *const places[][2] = {{"HF_HUB_CACHE", ""},
                                            {"HUGGINGFACE_HUB_CACHE", ""},
                                            {"HF_HOME", "/hub"},
                                            {"XDG_CACHE_HOME", "/huggingface/hub"},
                                            {"HOME", "/.cache/huggingface/hub"}};
    const char *home = getenv("HOME");
    for (size_t i = 0; i < WFS_COUNT(places); i++) {
        const char *value = getenv(places[i][0]);
        bool at_home = value && home && value[0] == '~' && (!value[1] || value[1] == '/');
        if (value && *value)
            return wfs_format("%s%s%s", at_home ? home : "", value + at_home, places[i][1]);
    }
    return NULL;
}

/* A repository that was only ever fetched by commit has no main, and its snapshots are searched. */
static char *find_snapshot(const char *repository, const char *id, const char *rest)
{
    struct stat status;
    WFS_AUTOFREE char *name = strndup(id, (size_t)(rest - id));
    if (!name || lstat(name, &status) == 0)
        return NULL;
    char revision[WFS_REVISION_SIZE];
    WFS_AUTOFREE char *main = repository ? wfs_format("%s/refs/main", repository) : NULL;
    if (wfs_hub_read_revision(main, revision))
        return wfs_format("%s/snapshots/%s%s", repository, revision, rest);
    return repository && !*rest && access(repository, F_OK) == 0 ? strdup(repository) : NULL;
}

char *wfs_hub_find(const char *id)
{
    WFS_AUTOFREE char *cache = *id && *id != '/' && *id != '.' ? cache_directory() : NULL;
    if (!cache)
        return NULL;
    const char *first = strchrnul(id, '/');
    const char *second = *first ? strchrnul(first + 1, '/') : first;
    WFS_AUTOFREE char *owned = *first
                                   ? wfs_format("%s/models--%.*s--%.*s", cache, (int)(first - id),
                                                id, (int)(second - first - 1), first + 1)
                                   : NULL;
    char *found = find_snapshot(owned, id, second);
    WFS_AUTOFREE char *bare =
        found ? NULL : wfs_format("%s/models--%.*s", cache, (int)(first - id), id);
    return found ? found : find_snapshot(bare, id, first);
}

#include "discover/hub.h"

#include "base/size.h"
#include "base/slice.h"
#include "base/text.h"
#include "source/stores/hub/home.h"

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

bool wfs_hub_read_revision(wfs_store *store, const char *path, char revision[WFS_REVISION_SIZE])
{
    WFS_AUTOPTR(wfs_source) source = path ? wfs_store_find(store, path, NULL) : NULL;
    size_t length = source ? wfs_min(wfs_source_size(source), WFS_REVISION_SIZE - 1) : 0;
    if (length && wfs_source_read(source, 0, revision, length, NULL) < 0)
        length = 0;
    revision[length] = '\0';
    revision[strcspn(revision, "\r\n")] = '\0';
    return revision[0] != '\0';
}

/* A repository that was only ever fetched by commit has no main, and its snapshots are searched. */
static char *find_snapshot(const char *repository, const char *rest)
{
    char revision[WFS_REVISION_SIZE];
    WFS_AUTOFREE char *main = repository ? wfs_format("%s/refs/main", repository) : NULL;
    if (wfs_hub_read_revision(NULL, main, revision))
        return wfs_format("%s/snapshots/%s%s", repository, revision, rest);
    return repository && !*rest && access(repository, F_OK) == 0 ? strdup(repository) : NULL;
}

/* Whether the working directory may have a file that is named as ID is, up to END. */
static bool is_shadowed(const char *id, const char *end)
{
    struct stat status;
    WFS_AUTOFREE char *name = strndup(id, (size_t)(end - id));
    return !name || lstat(name, &status) == 0;
}

static char *find(const char *cache, const char *id, bool yields_to_files)
{
    const char *first = strchrnul(id, '/');
    const char *second = *first ? strchrnul(first + 1, '/') : first;
    if (*first && !(yields_to_files && is_shadowed(id, second))) {
        WFS_AUTOFREE char *owned = wfs_format("%s/models--%.*s--%.*s", cache, (int)(first - id), id,
                                              (int)(second - first - 1), first + 1);
        char *found = find_snapshot(owned, second);
        if (found)
            return found;
    }
    if (yields_to_files && is_shadowed(id, first))
        return NULL;
    WFS_AUTOFREE char *bare = wfs_format("%s/models--%.*s", cache, (int)(first - id), id);
    return find_snapshot(bare, first);
}

static bool may_be_id(const char *id)
{
    return *id && *id != '/' && *id != '.';
}

char *wfs_hub_find(const char *id)
{
    WFS_AUTOFREE char *cache = may_be_id(id) ? wfs_hub_cache_path() : NULL;
    return cache ? find(cache, id, true) : NULL;
}

char *wfs_hub_find_in(const char *cache, const char *id)
{
    return may_be_id(id) ? find(cache, id, false) : NULL;
}

char *wfs_hub_id_of(const char *path)
{
    const char *repository = strstr(path, "/models--");
    const char *snapshots = repository ? strstr(repository, "/snapshots/") : NULL;
    if (!snapshots)
        return NULL;
    const char *name = repository + strlen("/models--");
    const char *rest = strchrnul(snapshots + strlen("/snapshots/"), '/');
    WFS_AUTOFREE char *id = wfs_format("%.*s%s", (int)(snapshots - name), name, rest);
    WFS_AUTOFREE char *cache = strndup(path, (size_t)(repository - path));
    if (!id || !cache)
        return NULL;
    char *dashes = memmem(id, (size_t)(snapshots - name), "--", 2);
    if (dashes) {
        *dashes = '/';
        memmove(dashes + 1, dashes + 2, strlen(dashes + 2) + 1);
    }
    WFS_AUTOFREE char *found = wfs_hub_find_in(cache, id);
    return found && strcmp(found, path) == 0 ? WFS_STEAL(id) : NULL;
}

int wfs_hub_suggest(const char *path, wfs_error *error)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    const char *slash = path + strspn(path, allowed);
    if (error->code != ENOENT || !may_be_id(path) || *slash != '/' || is_shadowed(path, slash))
        return wfs_fail_with(error, error);
    const char *end = slash + 1 + strspn(slash + 1, allowed);
    if (end == slash + 1 || (*end && *end != '/' && *end != '@'))
        return wfs_fail_with(error, error);
    return wfs_fail(error, ENOENT,
                    "%s; an id is looked for only in your Hugging Face cache, so to read it from "
                    "the Hub, give hf://%s",
                    error->message, path);
}

#include "discover/catalog.h"

#include <string.h>

#include "base/size.h"
#include "base/slice.h"
#include "discover/probe.h"
#include "format/files/file_name.h"

void wfs_catalog_clear(wfs_catalog *catalog)
{
    for (size_t i = 0; i < catalog->count; i++)
        wfs_fileset_unref(catalog->filesets[i]);
    free(catalog->filesets);
    wfs_listing_clear(&catalog->listing);
    *catalog = (wfs_catalog){0};
}

/* An index may name shards that the listing does not cover: those in subdirectories, and any if it
 * lists only what bears on one file. */
static bool is_unlisted(const wfs_dirent *file, const wfs_scope *scope)
{
    return scope->only || strchr(file->name, '/');
}

static bool are_current(const char *directory, const wfs_dirent *entries, size_t total,
                        const wfs_scope *scope)
{
    WFS_AUTOFREE wfs_dirent *now = NULL;
    size_t count = 0;
    for (size_t i = 0; i < total; i++)
        if (is_unlisted(&entries[i], scope) && !WFS_APPEND(now, count, entries[i]))
            return false;
    if (!count || wfs_probe_entries(directory, now, count, scope, NULL) < 0)
        return !count;
    for (size_t i = 0, next = 0; next < count; i++)
        if (is_unlisted(&entries[i], scope) && !wfs_dirent_equal(&entries[i], &now[next++]))
            return false;
    return true;
}

static bool unlisted_files_are_current(const wfs_fileset *fileset, const wfs_scope *scope)
{
    return are_current(fileset->directory, fileset->files, fileset->source_count, scope) &&
           are_current(fileset->directory, fileset->directories, fileset->directory_count, scope);
}

bool wfs_catalog_is_current(const wfs_catalog *catalog, const wfs_listing *listing,
                            const wfs_scope *scope)
{
    const wfs_listing *old = &catalog->listing;
    if (catalog->provisional || old->count != listing->count ||
        strcmp(old->directory, listing->directory) != 0 ||
        !wfs_dirent_equal(&old->self, &listing->self))
        return false;
    for (size_t i = 0; i < listing->count; i++)
        if (!wfs_dirent_equal(&old->entries[i], &listing->entries[i]))
            return false;
    for (size_t i = 0; i < catalog->count; i++)
        if (!unlisted_files_are_current(catalog->filesets[i], scope))
            return false;
    return true;
}

static int compare_name(const void *name, const void *fileset)
{
    return strcmp(name, (*(wfs_fileset *const *)fileset)->name);
}

ptrdiff_t wfs_catalog_find(const wfs_catalog *catalog, const char *name)
{
    wfs_fileset **found = catalog->count ? bsearch(name, catalog->filesets, catalog->count,
                                                   sizeof(wfs_fileset *), compare_name)
                                         : NULL;
    return found ? found - catalog->filesets : -ENOENT;
}

bool wfs_catalog_has_primary(const wfs_catalog *catalog)
{
    for (size_t i = 0; i < catalog->count; i++)
        if (!catalog->filesets[i]->is_secondary)
            return true;
    return false;
}

/* A distributed checkpoint has its directory's name, which says nothing of what is in it. */
static bool is_model(const wfs_fileset *fileset)
{
    return !fileset->is_secondary && (!wfs_is_training_state(fileset->name) ||
                                      wfs_fileset_owns_file(fileset, WFS_DISTRIBUTED_HEAD));
}

bool wfs_catalog_has_model(const wfs_catalog *catalog)
{
    for (size_t i = 0; i < catalog->count; i++)
        if (is_model(catalog->filesets[i]))
            return true;
    return false;
}

ptrdiff_t wfs_catalog_user(const wfs_catalog *catalog, const char *name)
{
    for (size_t i = 0; i < catalog->count; i++)
        if (!catalog->filesets[i]->is_derived && wfs_fileset_has_file(catalog->filesets[i], name))
            return (ptrdiff_t)i;
    return -ENOENT;
}

ptrdiff_t wfs_catalog_owner(const wfs_catalog *catalog, const char *name, wfs_error *error)
{
    const wfs_dirent *original = wfs_listing_find_original(&catalog->listing, name);
    name = original ? original->name : name;
    ptrdiff_t named = wfs_catalog_find(catalog, name);
    if (named >= 0 && wfs_fileset_owns_file(catalog->filesets[named], name))
        return named;
    for (size_t i = 0; i < catalog->count; i++)
        if (wfs_fileset_owns_file(catalog->filesets[i], name))
            return (ptrdiff_t)i;
    ptrdiff_t user = wfs_catalog_user(catalog, name);
    if (user >= 0)
        return user;
    char indexed[NAME_MAX + 1];
    bool exists = wfs_listing_find(&catalog->listing, name) != NULL;
    if (named < 0 && exists && wfs_index_name(name, indexed))
        named = wfs_catalog_find(catalog, indexed);
    if (named >= 0)
        return named;
    return wfs_fail(error, exists ? EINVAL : ENOENT, "%s/%s: %s", catalog->listing.directory, name,
                    exists ? "not a checkpoint" : strerror(ENOENT));
}

ptrdiff_t wfs_catalog_choose(const wfs_catalog *catalog, wfs_error *error)
{
    static const char *const preferred[] = {"model.safetensors",
                                            "pytorch_model.bin",
                                            "diffusion_pytorch_model.safetensors",
                                            "diffusion_pytorch_model.bin",
                                            "adapter_model.safetensors",
                                            "adapter_model.bin"};
    const char *directory = catalog->listing.directory;
    for (size_t i = 0; i < WFS_COUNT(preferred); i++) {
        ptrdiff_t found = wfs_catalog_find(catalog, preferred[i]);
        if (found >= 0 && !catalog->filesets[found]->is_secondary)
            return found;
    }
    WFS_AUTO(wfs_text) names = {0};
    size_t primaries = 0;
    size_t models = 0;
    size_t chosen = 0;
    for (size_t i = 0; i < catalog->count; i++) {
        const wfs_fileset *fileset = catalog->filesets[i];
        wfs_text_printf(&names, "%s%s", i ? ", " : "", fileset->name);
        if (fileset->is_secondary)
            continue;
        chosen = is_model(fileset) || !primaries ? i : chosen;
        primaries++;
        models += is_model(fileset);
    }
    if (!primaries)
        return wfs_fail(error, ENOENT, "%s: it holds no checkpoint", directory);
    if (models == 1 || primaries == 1)
        return (ptrdiff_t)chosen;
    return wfs_fail(error, EINVAL, "%s: it holds several checkpoints; name one of %s", directory,
                    names.failed ? "them" : names.data);
}

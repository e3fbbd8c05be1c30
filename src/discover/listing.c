#include "discover/listing.h"

#include <string.h>

#include "base/size.h"
#include "discover/probe.h"
#include "format/files/file_name.h"
#include "format/files/siblings.h"

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const wfs_dirent *)a)->name, ((const wfs_dirent *)b)->name);
}

static int add_names(wfs_listing *listing, const wfs_scope *scope, wfs_error *error)
{
    const char *directory = listing->directory;
    WFS_AUTO(wfs_text) names = {0};
    if (scope->only)
        WFS_TRY(
            wfs_names_related(scope->store, directory, scope->only, scope->is_head, &names, error));
    else
        WFS_TRY(wfs_store_list(scope->store, directory, &names, error));
    char original[NAME_MAX + 1];
    for (size_t at = 0, end = names.length; at < end && !names.failed;
         at += strlen(names.data + at) + 1)
        if (wfs_packed_name(names.data + at, original))
            wfs_text_add(&names, original, strlen(original) + 1);
    const char *kept =
        names.failed ? NULL : wfs_pool_copy(&listing->pool, names.data, names.length);
    if (!kept)
        return wfs_fail_memory(error);
    for (size_t at = 0; at < names.length; at += strlen(kept + at) + 1)
        if (!WFS_APPEND(listing->entries, listing->count, (wfs_dirent){.name = kept + at}))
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

/* LISTING has the entries before it. A packed file is there already, under its original's name. */
static bool is_listed(const wfs_listing *listing, const wfs_dirent *entry)
{
    if (wfs_listing_find_original(listing, entry->name))
        return false;
    bool vanished = entry->error == ENOENT && !entry->is_link;
    bool special = !entry->error && !S_ISREG(entry->mode) && !S_ISDIR(entry->mode);
    return !vanished && !special && entry->error != EXDEV;
}

int wfs_listing_read(wfs_listing *listing, const char *directory, const wfs_scope *scope,
                     wfs_error *error)
{
    listing->store = wfs_store_ref(scope->store);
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
        if (is_listed(listing, &listing->entries[i]))
            listing->entries[listing->count++] = listing->entries[i];
    }
    return 0;
}

void wfs_listing_clear(wfs_listing *listing)
{
    wfs_store_unref(listing->store);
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

const wfs_dirent *wfs_listing_find_original(const wfs_listing *listing, const char *name)
{
    char original[NAME_MAX + 1];
    const wfs_dirent *found =
        wfs_packed_name(name, original) ? wfs_listing_find(listing, original) : NULL;
    return found && found->is_packed ? found : NULL;
}

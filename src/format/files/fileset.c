#include "format/files/fileset.h"

#include <string.h>

#include "base/hash.h"
#include "base/size.h"
#include "base/text.h"

wfs_fileset *wfs_fileset_new(const char *directory, const char *name)
{
    WFS_AUTOPTR(wfs_fileset) fileset = malloc(sizeof(*fileset));
    if (!fileset)
        return NULL;
    *fileset = (wfs_fileset){.refs = 1};
    fileset->directory = wfs_pool_string(&fileset->pool, directory);
    fileset->name = wfs_pool_string(&fileset->pool, name);
    return fileset->directory && fileset->name ? WFS_STEAL(fileset) : NULL;
}

wfs_fileset *wfs_fileset_single(const char *directory, const wfs_dirent *file)
{
    WFS_AUTOPTR(wfs_fileset) fileset = wfs_fileset_new(directory, file->name);
    if (!fileset || !wfs_fileset_add_shard(fileset, file))
        return NULL;
    wfs_fileset_seal(fileset);
    return WFS_STEAL(fileset);
}

wfs_fileset *wfs_fileset_ref(wfs_fileset *fileset)
{
    wfs_refs_take(&fileset->refs);
    return fileset;
}

void wfs_fileset_unref(wfs_fileset *fileset)
{
    if (!fileset || !wfs_refs_drop(&fileset->refs))
        return;
    for (size_t i = 0; i < fileset->member_count; i++)
        wfs_fileset_unref(fileset->members[i]);
    wfs_store_unref(fileset->store);
    free(fileset->members);
    free(fileset->directories);
    free(fileset->files);
    wfs_pool_clear(&fileset->pool);
    free(fileset);
}

bool wfs_fileset_add_index(wfs_fileset *fileset, const wfs_dirent *file)
{
    if (!fileset->store)
        fileset->store = wfs_store_ref(file->store);
    wfs_dirent copy = *file;
    copy.name = wfs_pool_string(&fileset->pool, file->name);
    return copy.name && WFS_APPEND(fileset->files, fileset->file_count, copy);
}

bool wfs_fileset_add_companion(wfs_fileset *fileset, const wfs_dirent *file)
{
    bool added = wfs_fileset_add_index(fileset, file);
    fileset->source_count = fileset->file_count;
    return added;
}

bool wfs_fileset_add_shard(wfs_fileset *fileset, const wfs_dirent *file)
{
    bool added = wfs_fileset_add_companion(fileset, file);
    fileset->shard_count = fileset->file_count;
    return added;
}

bool wfs_fileset_set_warning(wfs_fileset *fileset, const char *name, const char *what)
{
    WFS_AUTOFREE char *warning = wfs_format("%s/%s: %s", fileset->directory, name, what);
    fileset->warning = warning ? wfs_pool_string(&fileset->pool, warning) : NULL;
    return fileset->warning != NULL;
}

bool wfs_fileset_set_problem(wfs_fileset *fileset, const char *problem)
{
    if (!fileset->problem)
        fileset->problem = wfs_pool_string(&fileset->pool, problem);
    return fileset->problem != NULL;
}

/* The device number is left out, since a container may see the same file under another. */
void wfs_fileset_seal(wfs_fileset *fileset)
{
    uint64_t version = 0;
    for (size_t i = 0; i < fileset->file_count; i++) {
        const wfs_dirent *file = &fileset->files[i];
        version = wfs_hash_string(version, file->name + fileset->prefix_length);
        version = wfs_hash_number(version, file->stamp.inode);
        version = wfs_hash_number(version, file->stamp.size);
        version = wfs_hash_number(version, (uint64_t)file->stamp.seconds);
        version = wfs_hash_number(version, (uint64_t)file->stamp.nanoseconds);
        version = wfs_hash_number(version, file->stamp.changed);
    }
    fileset->version = version ? version : 1;
}

static bool same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

bool wfs_fileset_equal(const wfs_fileset *a, const wfs_fileset *b)
{
    if (a->file_count != b->file_count || a->is_secondary != b->is_secondary ||
        a->is_derived != b->is_derived || wfs_fileset_is_guarded(a) != wfs_fileset_is_guarded(b) ||
        !same_text(a->name, b->name) || !same_text(a->directory, b->directory) ||
        !same_text(a->problem, b->problem) || !same_text(a->warning, b->warning))
        return false;
    for (size_t i = 0; i < a->file_count; i++)
        if (!wfs_dirent_equal(&a->files[i], &b->files[i]))
            return false;
    return true;
}

bool wfs_fileset_has_file(const wfs_fileset *fileset, const char *name)
{
    for (size_t i = 0; i < fileset->file_count; i++)
        if (strcmp(fileset->files[i].name, name) == 0)
            return true;
    return false;
}

bool wfs_fileset_owns_file(const wfs_fileset *fileset, const char *name)
{
    for (size_t i = 0; i < fileset->file_count; i++)
        if ((i < fileset->shard_count || i >= fileset->source_count) &&
            strcmp(fileset->files[i].name, name) == 0)
            return true;
    return false;
}

bool wfs_fileset_is_guarded(const wfs_fileset *fileset)
{
    for (size_t i = 0; i < fileset->directory_count; i++)
        if (fileset->directories[i].guarded)
            return true;
    return false;
}

bool wfs_fileset_is_pending(const wfs_fileset *fileset)
{
    for (size_t i = 0; i < fileset->file_count; i++)
        if (fileset->files[i].error == WFS_PENDING)
            return true;
    return false;
}

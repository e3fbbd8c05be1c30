#include "format/candidate.h"

#include <string.h>

#include "core/path.h"
#include "core/size.h"

wfs_candidate *wfs_candidate_new(const char *directory, const char *name)
{
    WFS_AUTOPTR(wfs_candidate) candidate = malloc(sizeof(*candidate));
    if (!candidate)
        return NULL;
    *candidate = (wfs_candidate){.refs = 1};
    candidate->directory = wfs_pool_string(&candidate->pool, directory);
    candidate->name = wfs_pool_string(&candidate->pool, name);
    return candidate->directory && candidate->name ? WFS_STEAL(candidate) : NULL;
}

wfs_candidate *wfs_candidate_single(const char *directory, const wfs_dirent *file)
{
    WFS_AUTOPTR(wfs_candidate) candidate = wfs_candidate_new(directory, file->name);
    if (!candidate || !wfs_candidate_add_shard(candidate, file))
        return NULL;
    wfs_candidate_seal(candidate);
    return WFS_STEAL(candidate);
}

wfs_candidate *wfs_candidate_ref(wfs_candidate *candidate)
{
    wfs_refs_take(&candidate->refs);
    return candidate;
}

void wfs_candidate_unref(wfs_candidate *candidate)
{
    if (!candidate || !wfs_refs_drop(&candidate->refs))
        return;
    free(candidate->files);
    wfs_pool_clear(&candidate->pool);
    free(candidate);
}

bool wfs_candidate_add_index(wfs_candidate *candidate, const wfs_dirent *file)
{
    wfs_dirent copy = *file;
    copy.name = wfs_pool_string(&candidate->pool, file->name);
    return copy.name && WFS_APPEND(candidate->files, candidate->file_count, copy);
}

bool wfs_candidate_add_shard(wfs_candidate *candidate, const wfs_dirent *file)
{
    bool added = wfs_candidate_add_index(candidate, file);
    candidate->shard_count = candidate->file_count;
    return added;
}

bool wfs_candidate_set_problem(wfs_candidate *candidate, const wfs_error *problem)
{
    if (!candidate->problem)
        candidate->problem = wfs_pool_string(&candidate->pool, problem->message);
    return candidate->problem != NULL;
}

/* The device number is left out, since a container may see the same file under another. */
void wfs_candidate_seal(wfs_candidate *candidate)
{
    uint64_t version = 0;
    for (size_t i = 0; i < candidate->file_count; i++) {
        const wfs_dirent *file = &candidate->files[i];
        version = wfs_hash_string(version, file->name);
        version = wfs_hash_number(version, file->stamp.inode);
        version = wfs_hash_number(version, file->stamp.size);
        version = wfs_hash_number(version, (uint64_t)file->stamp.seconds);
        version = wfs_hash_number(version, (uint64_t)file->stamp.nanoseconds);
    }
    candidate->version = version ? version : 1;
}

static bool same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

bool wfs_candidate_equal(const wfs_candidate *a, const wfs_candidate *b)
{
    if (a->file_count != b->file_count || !same_text(a->name, b->name) ||
        !same_text(a->directory, b->directory) || !same_text(a->problem, b->problem) ||
        !same_text(a->warning, b->warning))
        return false;
    for (size_t i = 0; i < a->file_count; i++)
        if (!wfs_dirent_equal(&a->files[i], &b->files[i]))
            return false;
    return true;
}

bool wfs_candidate_has_file(const wfs_candidate *candidate, const char *name)
{
    for (size_t i = 0; i < candidate->file_count; i++)
        if (strcmp(candidate->files[i].name, name) == 0)
            return true;
    return false;
}

bool wfs_candidate_is_pending(const wfs_candidate *candidate)
{
    for (size_t i = 0; i < candidate->file_count; i++)
        if (candidate->files[i].error == WFS_PENDING)
            return true;
    return false;
}

char *wfs_candidate_path(const wfs_candidate *candidate)
{
    size_t which = candidate->file_count > candidate->shard_count ? candidate->shard_count : 0;
    return wfs_path_join(candidate->directory, candidate->files[which].name);
}

wfs_source *wfs_dirent_source(const char *directory, const wfs_dirent *file, wfs_error *error)
{
    WFS_AUTOFREE char *path = wfs_path_join(directory, file->name);
    if (!path)
        return wfs_fail_memory_null(error);
    if (file->error == ENOENT)
        return wfs_fail_null(error, EIO, "%s: %s; download it again", path,
                             file->is_link ? "a dangling link, whose target is missing"
                                           : "this shard is missing");
    if (file->error == WFS_PENDING)
        return wfs_fail_null(error, WFS_PENDING, "%s: it does not answer", path);
    if (file->error)
        return wfs_fail_null(error, EIO, "%s: %s", path, strerror(file->error));
    if (!S_ISREG(file->mode))
        return wfs_fail_null(error, EIO, "%s: not a regular file", path);
    wfs_source *source = wfs_source_new(path, &file->stamp);
    return source ? source : wfs_fail_memory_null(error);
}

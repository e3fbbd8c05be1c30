#include "format/files/dirent.h"

#include <string.h>

#include "base/text.h"
#include "format/files/file_name.h"

static wfs_dirent look(const char *directory, const char *name, const wfs_scope *scope,
                       char real[PATH_MAX])
{
    wfs_bounds bounds = {scope->fence, scope->shared};
    wfs_file_status entry = wfs_store_look(scope->store, directory, name, &bounds, real);
    return (wfs_dirent){.name = name,
                        .store = scope->store,
                        .stamp = entry.stamp,
                        .mode = entry.mode,
                        .uid = entry.uid,
                        .gid = entry.gid,
                        .error = entry.error,
                        .is_link = entry.is_link,
                        .guarded = entry.guarded};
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
    bool is_broken_link = packed.is_link && !entry.is_link && packed.error;
    if (S_ISREG(packed.mode) || packed.error == ENOMEM || is_broken_link)
        return packed;
    return entry;
}

char *wfs_dirent_path(const char *directory, const wfs_dirent *file)
{
    WFS_AUTOFREE char *path = wfs_store_path(file->store, directory, file->name);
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
    if (file->error == ENOENT && file->is_link && wfs_local_link_target(path, target))
        return wfs_fail_null(error, EIO,
                             "%s: a dangling link, whose target %s is missing; download it again",
                             path, target);
    if (file->error == ENOENT)
        return wfs_fail_null(error, EIO, "%s: this shard is missing; download it again", path);
    if (file->error == WFS_PENDING)
        return wfs_fail_null(error, WFS_PENDING, "%s: it does not answer", path);
    if (file->error) {
        wfs_error cause;
        wfs_store_explain(file->store, path, file->error, &cause);
        return wfs_fail_null(error, EIO, "%s", cause.message);
    }
    if (!S_ISREG(file->mode))
        return wfs_fail_null(error, EIO, "%s: not a regular file", path);
    return wfs_store_source(file->store, path, &file->stamp, error);
}

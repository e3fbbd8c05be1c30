#include "format/io/archive.h"

void wfs_archive_clear(wfs_archive *archive)
{
    free(archive->members);
    wfs_table_clear(&archive->by_name);
    wfs_text_clear(&archive->sought);
    wfs_pool_clear(&archive->pool);
}

int wfs_archive_add(wfs_archive *archive, wfs_slice name, wfs_extent extent, wfs_error *error)
{
    name.bytes = wfs_pool_copy(&archive->pool, name.bytes, name.length);
    if (!name.bytes ||
        !wfs_text_claim(&archive->sought, wfs_sub_sat(name.length, archive->sought.length)) ||
        !wfs_table_set(&archive->by_name, name.bytes, name.length, (uint32_t)archive->count) ||
        !WFS_APPEND(archive->members, archive->count, (wfs_member){name, extent}))
        return wfs_fail_memory(error);
    return 0;
}

const wfs_member *wfs_archive_find(const wfs_archive *archive, const char *prefix, wfs_slice name)
{
    char *sought = archive->sought.data;
    size_t length = archive->root.length + strlen(prefix) + name.length;
    if (!archive->count || length > archive->sought.length)
        return NULL;
    if (archive->root.length)
        memcpy(sought, archive->root.bytes, archive->root.length);
    memcpy(stpcpy(sought + archive->root.length, prefix), name.bytes, name.length);
    uint32_t index = wfs_table_get(&archive->by_name, sought, length);
    return index == WFS_ABSENT ? NULL : &archive->members[index];
}

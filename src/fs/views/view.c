#include "fs/views/view.h"

#include <string.h>

#include "base/size.h"
#include "format/names.h"

const wfs_view *const wfs_views[] = {&wfs_tensors_view, &wfs_npy_view, &wfs_aligned_view,
                                     &wfs_meta_view, NULL};
_Static_assert(WFS_COUNT(wfs_views) <= WFS_MAX_VIEWS, "a snapshot has room for every view");

static int add(wfs_entries *entries, wfs_entry entry, wfs_error *error)
{
    if (!entry.name ||
        !wfs_table_set(&entries->by_name, entry.name, strlen(entry.name),
                       (uint32_t)entries->count) ||
        !WFS_APPEND(entries->entries, entries->count, entry))
        return wfs_fail_memory(error);
    if (entry.subdirectory ? entry.subdirectory->error == WFS_PENDING
                           : wfs_fileset_is_pending(entry.content.parsed->fileset))
        wfs_entries_defer(entries, entries->count - 1);
    return 0;
}

void wfs_entries_defer(wfs_entries *entries, size_t first)
{
    for (size_t i = first; i < entries->count; i++)
        entries->has_pending = entries->entries[i].is_pending = true;
}

int wfs_entries_add_subdirectory(wfs_entries *entries, const wfs_dirent *subdirectory,
                                 wfs_error *error)
{
    return add(entries, (wfs_entry){subdirectory->name, subdirectory}, error);
}

int wfs_entries_add(wfs_entries *entries, const char *stem, const char *suffix, wfs_content content,
                    wfs_error *error)
{
    WFS_AUTO(wfs_text) name = {0};
    WFS_AUTO(wfs_table) tried = {0};
    wfs_text_puts(&name, stem);
    wfs_name_fit(&name, NAME_MAX - strlen(suffix), &tried);
    wfs_text_puts(&name, suffix);
    while (!name.failed && wfs_table_get(&entries->by_name, name.data, name.length) != WFS_ABSENT) {
        name.length -= strlen(suffix);
        const char *taken = wfs_pool_copy(&entries->pool, name.data, name.length);
        name.failed = !taken || !wfs_table_set(&tried, taken, name.length, 0);
        wfs_name_fit(&name, NAME_MAX - strlen(suffix), &tried);
        wfs_text_puts(&name, suffix);
    }
    const char *kept = name.failed ? NULL : wfs_pool_string(&entries->pool, name.data);
    WFS_TRY(add(entries, (wfs_entry){kept, .content = content}, error));
    wfs_parsed_ref(content.parsed);
    return 0;
}

void wfs_entries_clear(wfs_entries *entries)
{
    for (size_t i = 0; i < entries->count; i++)
        wfs_parsed_unref(entries->entries[i].content.parsed);
    free(entries->entries);
    wfs_table_clear(&entries->by_name);
    wfs_pool_clear(&entries->pool);
    *entries = (wfs_entries){0};
}

int wfs_list_checkpoints(const wfs_dir_scan *scan, wfs_entries *entries, wfs_error *error)
{
    for (size_t i = 0; i < scan->catalog->count; i++)
        WFS_TRY(wfs_entries_add(entries, scan->catalog->filesets[i]->name, "",
                                (wfs_content){.parsed = scan->parsed[i]}, error));
    return 0;
}

/* aligned/: SOURCE again. */
#include "fs/view.h"

static uint64_t size_unchanged(const wfs_content *content)
{
    return content->slot->candidate->files[0].stamp.size;
}

static int build_unchanged(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    const wfs_candidate *candidate = content->slot->candidate;
    WFS_AUTOPTR(wfs_source) source =
        wfs_dirent_source(candidate->directory, candidate->files, error);
    return source ? wfs_layout_add(layout, 0, source, NULL, 0, wfs_source_size(source), error)
                  : -EIO;
}

static const wfs_maker unchanged = {build_unchanged, size_unchanged};

static bool is_shown(const wfs_shelf *shelf, const wfs_dirent *file)
{
    const wfs_catalog *catalog = shelf->catalog;
    return S_ISREG(file->mode) &&
           (!shelf->mount->scope.only ||
            (catalog->count && wfs_candidate_has_file(catalog->candidates[0], file->name)));
}

static int list(const wfs_shelf *shelf, wfs_entries *entries, wfs_error *error)
{
    const wfs_listing *listing = &shelf->catalog->listing;
    for (size_t i = 0; i < listing->count; i++) {
        const wfs_dirent *file = &listing->entries[i];
        if (!is_shown(shelf, file))
            continue;
        WFS_AUTOPTR(wfs_candidate) alone = wfs_candidate_single(listing->directory, file);
        WFS_AUTOPTR(wfs_slot) slot = alone ? wfs_slot_get(shelf->mount, alone) : NULL;
        if (!slot)
            return wfs_fail_memory(error);
        WFS_TRY(wfs_entries_add(entries, file->name, "", (wfs_content){&unchanged, slot}, error));
    }
    return 0;
}

const wfs_view wfs_aligned_view = {.name = "aligned", .list = list, .mirrors = true};

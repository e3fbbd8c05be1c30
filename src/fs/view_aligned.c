/* aligned/: SOURCE again, with safetensors realigned where they need it, and twins for pickles. */
#include "format/file_name.h"
#include "format/rewrite.h"
#include "fs/twins.h"

static uint64_t size_unchanged(const wfs_content *content, const wfs_item *item)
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

/* A file that cannot be parsed stays as it is, so that its loader can say what it makes of it. */
static int build_realigned(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    /* The usual names are taken at their word, so that a damaged file is logged. */
    if (!wfs_is_named_safetensors(content->slot->candidate->name) &&
        wfs_slot_sniff(content->slot) != &wfs_safetensors_reader)
        return build_unchanged(content, layout, error);
    WFS_AUTOPTR(wfs_model) model = NULL;
    int result = wfs_slot_model(content->slot, &model, error);
    if (result < 0 && !content->slot->failure)
        return result;
    return result == 0 && wfs_rewrite_is_needed(model) ? wfs_rewrite_layout(model, 0, layout, error)
                                                       : build_unchanged(content, layout, error);
}

static const wfs_maker realigned = {build_realigned};

static bool is_shown(const wfs_shelf *shelf, const wfs_entries *entries, const wfs_dirent *file)
{
    const wfs_catalog *catalog = shelf->catalog;
    bool may_be_file =
        file->error == WFS_PENDING &&
        wfs_table_get(&entries->by_name, file->name, strlen(file->name)) == WFS_ABSENT;
    return (S_ISREG(file->mode) || may_be_file) &&
           (!shelf->mount->file[0] ||
            (catalog->count && wfs_candidate_has_file(catalog->candidates[0], file->name)));
}

static int list(const wfs_shelf *shelf, wfs_entries *entries, wfs_error *error)
{
    const wfs_listing *listing = &shelf->catalog->listing;
    bool any_safetensors = false;
    for (size_t i = 0; i < listing->count; i++) {
        const wfs_dirent *file = &listing->entries[i];
        if (!is_shown(shelf, entries, file))
            continue;
        WFS_AUTOPTR(wfs_candidate) alone = wfs_candidate_single(listing->directory, file);
        WFS_AUTOPTR(wfs_slot) slot = alone ? wfs_slot_get(shelf->mount, alone) : NULL;
        if (!slot)
            return wfs_fail_memory(error);
        bool may_be_safetensors = wfs_checkpoint_extension(file->name) || shelf->mount->file[0];
        const wfs_maker *maker = may_be_safetensors ? &realigned : &unchanged;
        any_safetensors |= wfs_is_named_safetensors(file->name);
        WFS_TRY(wfs_entries_add(entries, file->name, "", (wfs_content){maker, slot}, error));
    }
    return any_safetensors ? 0 : wfs_list_twins(shelf, entries, error);
}

const wfs_view wfs_aligned_view = {.name = "aligned", .list = list, .mirrors = true};

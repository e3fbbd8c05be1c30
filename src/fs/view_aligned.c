/* aligned/: SOURCE again, with safetensors realigned where they need it, and twins for pickles. */
#include <strings.h>

#include "format/file_name.h"
#include "format/rewrite.h"
#include "fs/twins.h"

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

/* A file that cannot be parsed stays as it is, so that its loader can say what it makes of it. */
static int build_realigned(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    const wfs_model *model;
    int result = wfs_slot_model(content->slot, &model, error);
    if (result < 0 && !content->slot->failure)
        return result;
    return result == 0 && wfs_rewrite_is_needed(model) ? wfs_rewrite_layout(model, 0, layout, error)
                                                       : build_unchanged(content, layout, error);
}

static const wfs_maker realigned = {build_realigned};

/* The usual names are taken at their word, so that listing them reads nothing. */
static bool is_safetensors(const wfs_shelf *shelf, const wfs_dirent *file)
{
    const char *extension = wfs_checkpoint_extension(file->name);
    if (extension && (!strcasecmp(extension, ".safetensors") || !strcasecmp(extension, ".sft")))
        return true;
    return (extension || shelf->mount->scope.only) &&
           wfs_sniff(shelf->catalog->listing.directory, file) == &wfs_safetensors_reader;
}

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
    bool any_safetensors = false;
    for (size_t i = 0; i < listing->count; i++) {
        const wfs_dirent *file = &listing->entries[i];
        if (!is_shown(shelf, file))
            continue;
        WFS_AUTOPTR(wfs_candidate) alone = wfs_candidate_single(listing->directory, file);
        WFS_AUTOPTR(wfs_slot) slot = alone ? wfs_slot_get(shelf->mount, alone) : NULL;
        if (!slot)
            return wfs_fail_memory(error);
        const wfs_maker *maker = is_safetensors(shelf, file) ? &realigned : &unchanged;
        any_safetensors |= maker == &realigned;
        WFS_TRY(wfs_entries_add(entries, file->name, "", (wfs_content){maker, slot}, error));
    }
    return any_safetensors ? 0 : wfs_list_twins(shelf, entries, error);
}

const wfs_view wfs_aligned_view = {.name = "aligned", .list = list, .mirrors = true};

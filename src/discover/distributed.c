/* Grouping what torch.distributed.checkpoint leaves in a directory, and what trainers add to it. */
#include <string.h>

#include "base/size.h"
#include "base/text.h"
#include "discover/heads.h"
#include "format/files/file_name.h"

static bool is_file(const wfs_listing *listing, const char *name)
{
    const wfs_dirent *found = wfs_listing_find(listing, name);
    return found && !S_ISDIR(found->mode);
}

/* The first whose name ends so, or NULL. */
static const wfs_dirent *find_file_with(const wfs_listing *listing, const char *suffix)
{
    for (size_t i = 0; i < listing->count; i++) {
        const wfs_dirent *file = &listing->entries[i];
        if (!S_ISDIR(file->mode) && wfs_has_suffix(file->name, suffix))
            return file;
    }
    return NULL;
}

/* Megatron, Megatron Bridge and Lightning keep there what is no tensor. */
static bool is_side_file(const wfs_fileset *fileset)
{
    const char *name = fileset->name;
    return !wfs_fileset_index(fileset) &&
           (!strcmp(name, "common.pt") || !strcmp(name, "train_state.pt") ||
            !strcmp(name, "meta.pt") || wfs_is_training_state(name));
}

/* Whether it is the model again, in one piece. A pickle may be anything, so its name has to say. */
static bool is_export(const wfs_fileset *fileset)
{
    const char *name = fileset->name;
    if (is_side_file(fileset))
        return false;
    return fileset->is_derived || wfs_is_named_safetensors(name) || strcasestr(name, ".gguf") ||
           strcasestr(name, "model") || strcasestr(name, "weights") ||
           strcasestr(name, "consolidated");
}

/* Why the directory's tensors cannot be read, if it has those of a distributed checkpoint. */
static const char *diagnose(const wfs_listing *listing)
{
    /* Ranks that save without one another write __0.metadata and so on. */
    if (find_file_with(listing, WFS_DISTRIBUTED_HEAD))
        return NULL;
    if (find_file_with(listing, WFS_DISTRIBUTED_SUFFIX))
        return "a distributed checkpoint without its " WFS_DISTRIBUTED_HEAD
               ", which is written last and is a hidden file; wait if it is still being saved, or "
               "else copy it again with that";
    if (is_file(listing, "common.pt") && is_file(listing, "metadata.json"))
        return "a Megatron checkpoint whose tensors are not in the torch_dist format, as with "
               "zarr, "
               "which weightfs does not read; have Megatron save it with --ckpt-format torch_dist";
    return NULL;
}

/* A fileset needs a file, whose owner and mode it takes. */
static const wfs_dirent *find_witness(const wfs_listing *listing)
{
    const wfs_dirent *data = find_file_with(listing, WFS_DISTRIBUTED_SUFFIX);
    return data ? data : wfs_listing_find(listing, "metadata.json");
}

static bool add_unreadable(wfs_grouping *g, const char *cause)
{
    wfs_error problem;
    wfs_error_set(&problem, EIO, "%s: %s", g->listing->directory, cause);
    wfs_fileset *fileset = wfs_grouping_add(g, wfs_distributed_name(g->listing));
    if (!fileset)
        return false;
    fileset->is_secondary = true;
    return wfs_fileset_add_shard(fileset, find_witness(g->listing)) &&
           wfs_fileset_set_problem(fileset, problem.message);
}

bool wfs_group_distributed(wfs_grouping *g)
{
    wfs_catalog *catalog = g->catalog;
    size_t before = catalog->count;
    bool is_primary = before > 0;
    for (size_t i = 0; i < before; i++)
        is_primary &= !is_export(catalog->filesets[i]);
    if (!before && g->scope->only_primary)
        return true;
    const char *cause = g->scope->only ? NULL : diagnose(g->listing);
    if (cause && !add_unreadable(g, cause))
        return false;
    if (is_file(g->listing, WFS_DISTRIBUTED_HEAD)) {
        const wfs_dirent *head = wfs_listing_find(g->listing, WFS_DISTRIBUTED_HEAD);
        bool is_named = g->scope->only && strcmp(g->scope->only, head->name) == 0;
        /* Beside its data it counts whatever it holds, so that damage in it is told. */
        bool has_data = find_file_with(g->listing, WFS_DISTRIBUTED_SUFFIX) != NULL;
        if (!wfs_group_secondary(g, head, is_named || has_data))
            return false;
    }
    if (catalog->count == before)
        return true;
    catalog->filesets[before]->is_secondary = !is_primary;
    for (size_t i = 0; i < before; i++)
        catalog->filesets[i]->is_secondary = is_side_file(catalog->filesets[i]);
    return true;
}

/* Gives the packed checkpoints of a directory the base that its WFS_BASE_FILE names.
 *
 * Only their content tells which of them are differences. That would take a read of every shard
 * with each listing, so all of them get it. */
#include "decode/packed/difference.h"
#include "discover/heads.h"

static bool is_packed(const wfs_fileset *fileset)
{
    for (size_t i = 0; i < fileset->shard_count; i++)
        if (fileset->files[i].is_packed ||
            wfs_has_suffix(fileset->files[i].name, WFS_PACKED_SUFFIX))
            return true;
    return false;
}

/* FILE names the base. It and the base's files go between the shards and the index. */
static bool add_base(wfs_grouping *g, wfs_fileset *fileset, const wfs_dirent *file,
                     const wfs_content_sample *sample)
{
    const wfs_index *index = &sample->index;
    WFS_AUTOFREE wfs_dirent *files = calloc(index->shard_count + 1, sizeof(*files));
    WFS_AUTO(wfs_pool) names = {0};
    if (!files || !wfs_grouping_look_for(g, index, wfs_slice_of(""), &names, files))
        return false;
    files[index->shard_count] = *file;
    wfs_dirent own_index = {0};
    if (wfs_fileset_index(fileset))
        own_index = fileset->files[--fileset->file_count];
    for (size_t i = 0; i <= index->shard_count; i++)
        if (!wfs_fileset_add_companion(fileset, &files[i]))
            return false;
    if (own_index.name && !wfs_fileset_add_index(fileset, &own_index))
        return false;
    wfs_fileset_seal(fileset);
    return wfs_grouping_add_members(g, fileset, index) &&
           (!sample->problem.code || wfs_fileset_set_problem(fileset, sample->problem.message));
}

bool wfs_group_bases(wfs_grouping *g)
{
    const wfs_catalog *catalog = g->catalog;
    size_t first = 0;
    while (first < catalog->count && !is_packed(catalog->filesets[first]))
        first++;
    const wfs_dirent *listed = wfs_listing_find(g->listing, WFS_BASE_FILE);
    if (first == catalog->count || (!listed && !g->scope->only))
        return true;
    wfs_dirent file = listed ? *listed : (wfs_dirent){.name = WFS_BASE_FILE};
    if (!listed && wfs_probe_entries(g->listing->directory, &file, 1, g->scope, NULL) < 0)
        return false;
    /* A store that hides its listing says EACCES of a file that it lacks. */
    if (file.error == ENOENT || (file.error == EACCES && !listed))
        return true;
    WFS_AUTOPTR(wfs_probe) probe = NULL;
    const wfs_content_sample *sample = wfs_grouping_sample(g, &file, &probe);
    for (size_t i = first; sample && i < catalog->count; i++)
        if (is_packed(catalog->filesets[i]) && !add_base(g, catalog->filesets[i], &file, sample))
            return false;
    return sample != NULL;
}

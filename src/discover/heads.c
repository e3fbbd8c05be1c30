#include "discover/heads.h"

#include "base/path.h"
#include "base/text.h"
#include "discover/ollama.h"
#include "format/files/file_name.h"

wfs_fileset *wfs_grouping_add(wfs_grouping *g, const char *name)
{
    WFS_AUTOPTR(wfs_fileset) fileset = wfs_fileset_new(g->listing->directory, name);
    if (!fileset || !WFS_APPEND(g->catalog->filesets, g->catalog->count, fileset))
        return NULL;
    return WFS_STEAL(fileset);
}

const wfs_content_sample *wfs_grouping_sample(wfs_grouping *g, const wfs_dirent *file,
                                              wfs_probe **probe)
{
    *probe = wfs_probe_content(g->listing->directory, file, g->scope, g->list_members);
    g->failed |= !*probe;
    if (!*probe)
        return NULL;
    const wfs_content_sample *sample = wfs_probe_sample(*probe);
    const wfs_dirent *listed = wfs_listing_find(g->listing, file->name);
    g->catalog->provisional |= sample->problem.code && !file->error;
    if (sample->problem.code == WFS_PENDING && listed)
        g->catalog->listing.entries[listed - g->listing->entries].error = WFS_PENDING;
    return sample;
}

static int compare_versions(const void *a, const void *b)
{
    return strverscmp(((const wfs_dirent *)a)->name, ((const wfs_dirent *)b)->name);
}

bool wfs_grouping_look_for(wfs_grouping *g, const wfs_index *index, wfs_slice prefix,
                           wfs_pool *pool, wfs_dirent *files)
{
    size_t unlisted = 0;
    for (size_t i = 0, back = index->shard_count; i < index->shard_count; i++) {
        size_t length = strlen(index->shards[i]);
        char *name = wfs_pool_new(pool, prefix.length + length + 1);
        if (!name)
            return false;
        memcpy(mempcpy(name, prefix.bytes, prefix.length), index->shards[i], length + 1);
        const wfs_dirent *listed = wfs_listing_find(g->listing, name);
        if (listed)
            files[--back] = *listed;
        else
            files[unlisted++].name = name;
    }
    if (wfs_probe_entries(g->listing->directory, files, unlisted, g->scope, NULL) < 0)
        return false;
    qsort(files, index->shard_count, sizeof(*files), compare_versions);
    return true;
}

/* What a message may tell of has a say in who reads it, so even an unfinished list counts. */
wfs_fileset *wfs_grouping_add_head(wfs_grouping *g, const char *name, const wfs_dirent *file,
                                   const wfs_content_sample *sample, bool is_index)
{
    const wfs_index *index = &sample->index;
    wfs_slice prefix = {file->name, (size_t)(wfs_path_name(file->name) - file->name)};
    wfs_fileset *fileset = wfs_grouping_add(g, name);
    WFS_AUTOFREE wfs_dirent *files = calloc(index->shard_count + 1, sizeof(*files));
    WFS_AUTO(wfs_pool) names = {0};
    if (!fileset || !files || !wfs_grouping_look_for(g, index, prefix, &names, files) ||
        (!is_index && !wfs_fileset_add_shard(fileset, file)))
        return NULL;
    fileset->prefix_length = prefix.length;
    for (size_t i = 0; i < index->shard_count; i++)
        if (!(is_index ? wfs_fileset_add_shard : wfs_fileset_add_companion)(fileset, &files[i]))
            return NULL;
    if ((is_index && !wfs_fileset_add_index(fileset, file)) ||
        (index->warning && !wfs_fileset_set_warning(fileset, file->name, index->warning)) ||
        (sample->problem.code && !wfs_fileset_set_problem(fileset, sample->problem.message)))
        return NULL;
    return fileset;
}

static bool add_secondary(wfs_grouping *g, const char *name, const wfs_dirent *file,
                          const wfs_content_sample *sample, bool is_index)
{
    wfs_fileset *fileset = wfs_grouping_add_head(g, name, file, sample, is_index);
    if (fileset)
        fileset->is_secondary = true;
    return fileset != NULL;
}

bool wfs_grouping_add_members(wfs_grouping *g, wfs_fileset *fileset, const wfs_index *index)
{
    fileset->members = calloc(index->member_count + 1, sizeof(wfs_fileset *));
    fileset->directories = calloc(index->directory_count + 1, sizeof(wfs_dirent));
    if (!fileset->members || !fileset->directories)
        return false;
    for (size_t i = 0; i < index->member_count; i++)
        fileset->members[fileset->member_count++] = wfs_fileset_ref(index->members[i]);
    for (size_t i = 0; i < index->directory_count; i++)
        if (!(fileset->directories[fileset->directory_count++].name =
                  wfs_pool_string(&fileset->pool, index->directories[i])))
            return false;
    return wfs_probe_entries(fileset->directory, fileset->directories, fileset->directory_count,
                             g->scope, NULL) == 0;
}

bool wfs_group_derived(wfs_grouping *g, const wfs_dirent *file, const char *name)
{
    static const wfs_content_sample unread;
    const char *only = g->scope->only;
    WFS_AUTOPTR(wfs_probe) probe = NULL;
    const wfs_content_sample *sample = g->scope->trail && !(only && strcmp(only, file->name) == 0)
                                           ? &unread
                                           : wfs_grouping_sample(g, file, &probe);
    wfs_fileset *fileset = sample ? wfs_grouping_add_head(g, name, file, sample, false) : NULL;
    if (!fileset)
        return false;
    fileset->is_derived = true;
    return wfs_grouping_add_members(g, fileset, &sample->index);
}

static bool is_nominated(const wfs_dirent *file, wfs_nomination nomination,
                         const wfs_content_sample *sample)
{
    if (nomination == WFS_NOMINATED_BY_NAME)
        return true;
    if (sample->problem.code && !sample->reader)
        return nomination == WFS_NOMINATED_UNLESS_FOREIGN || file->error == WFS_PENDING;
    return wfs_head_claim(&sample->head) != WFS_CLAIM_NONE ||
           (nomination == WFS_NOMINATED_UNLESS_FOREIGN && wfs_head_diagnose(&sample->head));
}

const char *wfs_distributed_name(const wfs_listing *listing)
{
    return listing->directory[1] ? wfs_path_name(listing->directory) : "checkpoint";
}

bool wfs_group_secondary(wfs_grouping *g, const wfs_dirent *file, bool is_named)
{
    const char *directory = g->listing->directory;
    bool is_manifest = wfs_is_manifest(directory, file->name);
    wfs_nomination nomination = wfs_secondary_nomination(file->name);
    if (!nomination && !is_manifest && !is_named)
        return true;
    WFS_AUTOPTR(wfs_probe) probe = NULL;
    const wfs_content_sample *sample = wfs_grouping_sample(g, file, &probe);
    if (!sample)
        return false;
    if (is_manifest)
        return (!sample->problem.code && !sample->index.shard_count) ||
               add_secondary(g, file->name, file, sample, true);
    if (strcmp(file->name, WFS_DISTRIBUTED_HEAD) == 0 && sample->reader == &wfs_distributed_reader)
        return add_secondary(g, wfs_distributed_name(g->listing), file, sample, false);
    return (!is_named && !is_nominated(file, nomination, sample)) ||
           add_secondary(g, file->name, file, sample, false);
}

static bool add_subdirectory(wfs_grouping *g, const wfs_dirent *head)
{
    g->catalog->provisional |= head->error == WFS_PENDING;
    if (head->error || !S_ISREG(head->mode))
        return true;
    WFS_AUTOPTR(wfs_probe) probe = NULL;
    const wfs_content_sample *sample = wfs_grouping_sample(g, head, &probe);
    WFS_AUTOFREE char *name = strndup(head->name, strcspn(head->name, "/"));
    return sample && name && (!sample->is_alone || add_secondary(g, name, head, sample, false));
}

bool wfs_group_subdirectories(wfs_grouping *g)
{
    WFS_AUTO(wfs_pool) names = {0};
    WFS_AUTOFREE wfs_dirent *heads = NULL;
    size_t count = 0;
    for (size_t i = 0; i < g->listing->count; i++) {
        const wfs_dirent *entry = &g->listing->entries[i];
        if (entry->error || !S_ISDIR(entry->mode))
            continue;
        WFS_AUTOFREE char *name = wfs_format("%s/" WFS_DISTRIBUTED_HEAD, entry->name);
        wfs_dirent head = {.name = name ? wfs_pool_string(&names, name) : NULL};
        if (!head.name || !WFS_APPEND(heads, count, head))
            return false;
    }
    if (count && wfs_probe_entries(g->listing->directory, heads, count, g->scope, NULL) < 0)
        return false;
    for (size_t i = 0; i < count; i++)
        if (!add_subdirectory(g, &heads[i]))
            return false;
    return true;
}

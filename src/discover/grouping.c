#include "discover/grouping.h"

#include <string.h>

#include "base/size.h"
#include "discover/heads.h"
#include "discover/members.h"
#include "format/files/file_name.h"
#include "format/files/missing.h"
#include "format/names.h"

static void wfs_grouping_clear(wfs_grouping *g)
{
    free(g->claims);
    wfs_catalog_clear(&g->orphans);
}

static bool group_by_index(wfs_grouping *g, const wfs_dirent *file, const char *name)
{
    WFS_AUTOPTR(wfs_probe) probe = NULL;
    const wfs_content_sample *sample = wfs_grouping_sample(g, file, &probe);
    wfs_fileset *fileset = sample ? wfs_grouping_add_head(g, name, file, sample, true) : NULL;
    if (!fileset)
        return false;
    bool any = false;
    for (size_t i = 0; i < fileset->shard_count; i++) {
        const wfs_dirent *shard = &fileset->files[i];
        const wfs_dirent *listed = wfs_listing_find(g->listing, shard->name);
        if (listed)
            g->claims[listed - g->listing->entries] = WFS_CLAIMED_BY_INDEX;
        any |= shard->error != ENOENT || shard->is_link;
    }
    if (any)
        return true;
    /* It moves there from the end of the catalog. */
    if (!WFS_APPEND(g->orphans.filesets, g->orphans.count, fileset))
        return false;
    g->catalog->count--;
    return true;
}

/* ".bin" is anybody's extension, so there the content has to speak for the file. */
static bool content_nominates(wfs_grouping *g, const wfs_dirent *file)
{
    bool expected = strcasestr(file->name, "model") != NULL;
    WFS_AUTOPTR(wfs_probe) probe = NULL;
    const wfs_content_sample *sample = wfs_grouping_sample(g, file, &probe);
    if (!sample || (sample->problem.code && !sample->reader))
        return expected || file->error == WFS_PENDING;
    const wfs_head *head = &sample->head;
    return wfs_head_claim(head) == WFS_CLAIM_PRIMARY ||
           (wfs_head_diagnose(head) && (expected || !wfs_head_is_blank(head)));
}

static bool is_nominated(wfs_grouping *g, const wfs_dirent *file)
{
    const char *extension = wfs_checkpoint_extension(file->name);
    return extension && (strcasecmp(extension, ".bin") != 0 || content_nominates(g, file));
}

typedef struct shard {
    const wfs_dirent *file;
    wfs_numbering numbering;
    char checkpoint[NAME_MAX + 1];
} shard;

static int compare_sets(const shard *a, const shard *b)
{
    int order = strcmp(a->checkpoint, b->checkpoint);
    if (!order)
        order = wfs_compare(a->numbering.total, b->numbering.total);
    if (!order)
        order = wfs_compare(a->numbering.start, b->numbering.start);
    /* "-1-of-2" and "-00001-of-00002" are two sets, but "-9-of-12" and "-10-of-12" are one. */
    return order ? order
                 : wfs_compare(a->numbering.length - (size_t)a->numbering.digits,
                               b->numbering.length - (size_t)b->numbering.digits);
}

static int compare_shards(const void *left, const void *right)
{
    const shard *a = left;
    const shard *b = right;
    int order = compare_sets(a, b);
    return order ? order : wfs_compare(a->numbering.number, b->numbering.number);
}

/* The numbers from FIRST to LAST should all be in SET. */
static bool note_missing(wfs_fileset *fileset, const shard *set, size_t count, uint32_t first,
                         uint32_t last)
{
    const char *name = set->file->name;
    const wfs_numbering *n = &set->numbering;
    WFS_AUTO(wfs_index) missing = {0};
    WFS_AUTOFREE char *path = wfs_format("%s/%s", fileset->directory, fileset->name);
    wfs_error problem;
    for (size_t next = 0; first <= last; first++) {
        while (next < count && set[next].numbering.number < first)
            next++;
        if (next < count && set[next].numbering.number == first)
            continue;
        WFS_AUTOFREE char *absent = wfs_format("%.*s-%0*u%s", (int)n->start, name, n->digits, first,
                                               name + n->start + 1 + n->digits);
        if (!absent || wfs_index_add_own(&missing, wfs_slice_of(absent), name, NULL) < 0)
            return false;
    }
    return path && (wfs_missing_report(&missing, path, &problem) == 0 ||
                    wfs_fileset_set_problem(fileset, problem.message));
}

static bool group_set(wfs_grouping *g, const shard *set, size_t count)
{
    bool nominated = false;
    for (size_t i = 0; i < count; i++) {
        /* What an index leaves out of its own set is a checkpoint by itself. */
        if (g->claims[set[i].file - g->listing->entries] == WFS_CLAIMED_BY_INDEX)
            return true;
        nominated = nominated || is_nominated(g, set[i].file);
    }
    if (!nominated)
        return true;
    wfs_fileset *fileset = wfs_grouping_add(g, set->checkpoint);
    if (!fileset)
        return false;
    /* Some writers count from 0: up to the total, or to one short of it. */
    uint32_t total = set->numbering.total;
    bool from_zero = set->numbering.number == 0;
    uint32_t expected = !from_zero;
    for (size_t i = 0; i < count; i++) {
        g->claims[set[i].file - g->listing->entries] = WFS_CLAIMED;
        expected += set[i].numbering.number == expected;
        if (!wfs_fileset_add_shard(fileset, set[i].file))
            return false;
    }
    if (expected == total && from_zero)
        return wfs_fileset_set_warning(
            fileset, set->file->name,
            "the shards count from 0 and have no index; if they should end at the "
            "total rather than one short of it, the last is missing");
    return expected > total || note_missing(fileset, set, count, expected, total - from_zero);
}

static bool group_by_number(wfs_grouping *g)
{
    WFS_AUTOFREE shard *shards = NULL;
    size_t count = 0;
    for (size_t i = 0; i < g->listing->count; i++) {
        shard found = {.file = &g->listing->entries[i]};
        if (!S_ISDIR(found.file->mode) && wfs_checkpoint_extension(found.file->name) &&
            !wfs_rank_file_name(found.file->name, NULL) &&
            wfs_shard_name(found.file->name, &found.numbering, found.checkpoint) &&
            !WFS_APPEND(shards, count, found))
            return false;
    }
    if (count)
        qsort(shards, count, sizeof(*shards), compare_shards);
    for (size_t start = 0, end = 0; start < count; start = end) {
        while (end < count && compare_sets(&shards[start], &shards[end]) == 0)
            end++;
        if (!group_set(g, shards + start, end - start))
            return false;
    }
    return true;
}

/* A file that the user named is taken whatever its name. */
static bool is_named(const wfs_grouping *g, const wfs_dirent *file)
{
    const char *only = g->scope->only;
    return only && strcmp(only, file->name) == 0;
}

static bool is_free(const wfs_grouping *g, size_t entry)
{
    char ignored[NAME_MAX + 1];
    const wfs_dirent *file = &g->listing->entries[entry];
    return g->claims[entry] == WFS_UNCLAIMED && !S_ISDIR(file->mode) &&
           !wfs_index_name(file->name, ignored);
}

/* Every rank's files are one checkpoint, but one that the user names is that rank's pieces. */
static bool group_ranks(wfs_grouping *g)
{
    const wfs_scope *scope = g->scope;
    if (scope->only && !scope->is_head)
        return true;
    wfs_fileset *fileset = NULL;
    for (size_t i = 0; i < g->listing->count; i++) {
        const wfs_dirent *file = &g->listing->entries[i];
        if (!is_free(g, i) || !wfs_rank_file_name(file->name, NULL))
            continue;
        g->claims[i] = WFS_CLAIMED;
        if (!fileset)
            fileset = wfs_grouping_add(g, WFS_JOINED_NAME);
        if (!fileset || !wfs_fileset_add_shard(fileset, file))
            return false;
        fileset->has_pieces = true;
    }
    return true;
}

static bool group_singles(wfs_grouping *g)
{
    for (size_t i = 0; i < g->listing->count; i++) {
        const wfs_dirent *file = &g->listing->entries[i];
        if (!is_free(g, i) || !is_nominated(g, file))
            continue;
        g->claims[i] = WFS_CLAIMED;
        wfs_fileset *fileset = wfs_grouping_add(g, file->name);
        if (!fileset || !wfs_fileset_add_shard(fileset, file))
            return false;
    }
    return true;
}

static bool group_derivations(wfs_grouping *g)
{
    char name[NAME_MAX + 1];
    for (size_t i = 0; i < g->listing->count; i++) {
        const wfs_dirent *file = &g->listing->entries[i];
        if (!is_free(g, i) || !wfs_derivation_name(file->name, name))
            continue;
        g->claims[i] = WFS_CLAIMED;
        if (!wfs_group_derived(g, file, name))
            return false;
    }
    return true;
}

/* A named file comes last, since it may turn out to belong to one of the others. */
static bool group_secondaries(wfs_grouping *g)
{
    for (int named = 0; named < 2; named++) {
        for (size_t i = 0; i < g->listing->count; i++) {
            const wfs_dirent *file = &g->listing->entries[i];
            if (is_free(g, i) && is_named(g, file) == named &&
                strcmp(file->name, WFS_DISTRIBUTED_HEAD) != 0 &&
                !(named && wfs_catalog_user(g->catalog, file->name) >= 0) &&
                !wfs_group_secondary(g, file, named))
                return false;
        }
    }
    return g->scope->only || wfs_group_subdirectories(g);
}

static bool adopt_orphan(wfs_grouping *g, wfs_fileset *orphan)
{
    wfs_catalog *catalog = g->catalog;
    const wfs_dirent *index = wfs_fileset_index(orphan);
    for (size_t i = 0; i < catalog->count; i++) {
        wfs_fileset *heir = catalog->filesets[i];
        if (strcmp(heir->name, orphan->name) != 0 || wfs_fileset_index(heir))
            continue;
        if (!orphan->problem)
            return wfs_fileset_set_warning(
                heir, index->name, "a stale index, none of whose shards exist; it is ignored");
        if (heir->shard_count == 1)
            return wfs_fileset_set_warning(heir, index->name,
                                           "an index that cannot be read; it is ignored");
        return wfs_fileset_add_index(heir, index) && wfs_fileset_set_problem(heir, orphan->problem);
    }
    return WFS_APPEND(catalog->filesets, catalog->count, wfs_fileset_ref(orphan));
}

/* A name that is no file's own gives way to every file and directory, and to earlier groups. */
static bool make_names_unique(wfs_catalog *catalog)
{
    WFS_AUTO(wfs_table) taken = {0};
    WFS_AUTO(wfs_text) name = {0};
    for (size_t i = 0; i < catalog->listing.count; i++) {
        const char *real = catalog->listing.entries[i].name;
        if (!wfs_table_set(&taken, real, strlen(real), 0))
            return false;
    }
    for (size_t i = 0; i < catalog->count; i++) {
        wfs_fileset *fileset = catalog->filesets[i];
        bool is_real = wfs_fileset_owns_file(fileset, fileset->name) &&
                       wfs_table_get(&taken, fileset->name, strlen(fileset->name)) == 0 &&
                       !S_ISDIR(wfs_listing_find(&catalog->listing, fileset->name)->mode);
        if (!is_real && !fileset->prefix_length) {
            wfs_text_reset(&name);
            wfs_text_puts(&name, fileset->name);
            wfs_name_fit(&name, NAME_MAX, &taken);
            fileset->name = name.failed ? NULL : wfs_pool_string(&fileset->pool, name.data);
        }
        if (!fileset->name || !wfs_table_set(&taken, fileset->name, strlen(fileset->name), 1))
            return false;
        wfs_fileset_seal(fileset);
    }
    return true;
}

static int compare_filesets(const void *a, const void *b)
{
    return strcmp((*(wfs_fileset *const *)a)->name, (*(wfs_fileset *const *)b)->name);
}

static bool group(wfs_grouping *g)
{
    char name[NAME_MAX + 1];
    for (size_t i = 0; i < g->listing->count; i++) {
        const wfs_dirent *file = &g->listing->entries[i];
        if (!S_ISDIR(file->mode) && wfs_index_name(file->name, name) &&
            !group_by_index(g, file, name))
            return false;
    }
    if (!group_by_number(g) || !group_ranks(g) || !group_singles(g))
        return false;
    for (size_t i = 0; i < g->orphans.count; i++)
        if (!adopt_orphan(g, g->orphans.filesets[i]))
            return false;
    return group_derivations(g) && wfs_group_distributed(g) &&
           (g->scope->only_primary || group_secondaries(g)) && make_names_unique(g->catalog);
}

static void keep_only(wfs_catalog *catalog, const char *name)
{
    ptrdiff_t owner = wfs_catalog_owner(catalog, name, NULL);
    wfs_fileset *kept = owner >= 0 ? wfs_fileset_ref(catalog->filesets[owner]) : NULL;
    while (catalog->count)
        wfs_fileset_unref(catalog->filesets[--catalog->count]);
    if (kept)
        catalog->filesets[catalog->count++] = kept;
}

static int list_members(wfs_source *source, const wfs_scope *scope, wfs_index *index,
                        wfs_error *error)
{
    return wfs_members_list(wfs_catalog_read, source, scope, index, error);
}

int wfs_catalog_build(wfs_catalog *catalog, wfs_listing *listing, const wfs_scope *scope,
                      wfs_error *error)
{
    *catalog = (wfs_catalog){.listing = *listing};
    *listing = (wfs_listing){0};
    if (!scope->only && wfs_is_hub_absences(catalog->listing.directory))
        return 0;
    WFS_AUTO(wfs_grouping) g = {catalog, &catalog->listing, scope, list_members};
    g.claims = calloc(catalog->listing.count + 1, sizeof(*g.claims));
    if (!g.claims || !group(&g) || g.failed)
        return wfs_fail_memory(error);
    if (catalog->count)
        qsort(catalog->filesets, catalog->count, sizeof(wfs_fileset *), compare_filesets);
    if (scope->only)
        keep_only(catalog, scope->only);
    return wfs_group_bases(&g) ? 0 : wfs_fail_memory(error);
}

int wfs_catalog_read(wfs_catalog *catalog, const char *directory, const wfs_scope *scope,
                     wfs_error *error)
{
    WFS_AUTO(wfs_listing) listing = {0};
    WFS_TRY(wfs_listing_read(&listing, directory, scope, error));
    return wfs_catalog_build(catalog, &listing, scope, error);
}

/* Finding the one model below a directory that holds no primary model itself.
 *
 * Primary checkpoints are looked for first. Only if there is none do secondary ones count: those in
 * the directory itself, or else those below it. Training state comes last of all. */
#include "discover/search.h"

#include <string.h>

#include "base/path.h"
#include "base/text.h"
#include "discover/grouping.h"
#include "format/files/file_name.h"
#include "format/files/unread.h"

/* Enough for a Hub cache: a repository, snapshots, a revision, and a folder in that. */
#define MAX_LEVELS 4
/* A PATH such as / is a mistake, which should be answered at once. */
#define MAX_DIRECTORIES 500
/* As many as a message has room for. */
#define MAX_LISTED 6

void wfs_spot_clear(wfs_spot *spot)
{
    free(spot->path);
    free(spot->mirror);
    wfs_fileset_unref(spot->fileset);
    *spot = (wfs_spot){0};
}

/* INDEX may be the negated errno of the choice. */
static int take_fileset(wfs_spot *spot, const wfs_catalog *catalog, ptrdiff_t index,
                        wfs_error *error)
{
    if (index < 0)
        return (int)index;
    spot->is_checkpoint = true;
    spot->fileset = wfs_fileset_ref(catalog->filesets[index]);
    spot->path = wfs_path_join(spot->fileset->directory, spot->fileset->name);
    return spot->path ? 0 : wfs_fail_memory(error);
}

static int look_at_directory(wfs_spot *spot, wfs_store *store, const char *real, wfs_error *error)
{
    WFS_AUTO(wfs_catalog) catalog = {0};
    WFS_TRY(wfs_catalog_read(&catalog, real, &(wfs_scope){.store = store, .only_primary = true},
                             error));
    if (wfs_catalog_has_model(&catalog))
        return take_fileset(spot, &catalog, wfs_catalog_choose(&catalog, error), error);
    spot->path = strdup(real);
    return spot->path ? 0 : wfs_fail_memory(error);
}

/* A link keeps its own name and directory: in a Hub cache, its target has neither. A name that no
 * file has may still be that of a set of shards. */
static int look_at_file(wfs_spot *spot, wfs_store *store, const char *path, bool is_head,
                        wfs_error *error)
{
    const char *name = wfs_path_name(path);
    WFS_AUTOFREE char *parent = name > path ? strndup(path, (size_t)(name - path)) : strdup(".");
    if (!parent)
        return wfs_fail_memory(error);
    char real[PATH_MAX];
    int mode = wfs_store_resolve(store, parent, real, error);
    if (mode < 0)
        return wfs_store_explain(store, path, -mode, error);
    wfs_file_status file = wfs_store_look(store, real, name, NULL, NULL);
    bool exists = !file.error || file.is_link;
    wfs_scope scope = {.store = store, .only = exists ? name : NULL, .is_head = is_head};
    WFS_AUTO(wfs_catalog) catalog = {0};
    WFS_TRY(wfs_catalog_read(&catalog, real, &scope, error));
    return take_fileset(spot, &catalog, wfs_catalog_owner(&catalog, name, error), error);
}

int wfs_spot_look(wfs_spot *spot, wfs_store *store, const char *path, wfs_error *error)
{
    wfs_spot_clear(spot);
    if (!*path)
        return wfs_fail(error, ENOENT, "the path is empty");
    char real[PATH_MAX];
    int mode = wfs_store_resolve(store, path, real, error);
    if (mode == -ENOENT)
        return look_at_file(spot, store, path, false, error);
    WFS_TRY(mode);
    if (S_ISDIR(mode))
        return look_at_directory(spot, store, real, error);
    if (!S_ISREG(mode))
        return wfs_fail(error, EINVAL, "%s: neither a regular file nor a directory", path);
    return look_at_file(spot, store, path, false, error);
}

int wfs_spot_look_at_head(wfs_spot *spot, wfs_store *store, const char *path, wfs_error *error)
{
    wfs_spot_clear(spot);
    return look_at_file(spot, store, path, true, error);
}

bool wfs_is_worth_entering(const wfs_catalog *catalog, const wfs_dirent *entry)
{
    return !entry->error && S_ISDIR(entry->mode) &&
           !wfs_is_hub_blobs(&catalog->listing, entry->name) && !wfs_is_hub_absences(entry->name) &&
           wfs_catalog_find(catalog, entry->name) < 0;
}

/* Where a search looks, and how. */
typedef struct finder {
    wfs_store *store;
    wfs_spot_looker *look;
} finder;

typedef struct search {
    finder finder;
    const char *top;
    bool for_secondary;
    size_t directories;
    size_t found;
    char *best;
    int best_merit;
    size_t equals; /* of that merit, itself included */
    wfs_text names;
} search;

static void search_clear(search *self)
{
    free(self->best);
    wfs_text_clear(&self->names);
}

static int merit_of(const search *self, const char *path)
{
    const char *name = wfs_path_name(path);
    if (!self->for_secondary || wfs_is_training_state(name))
        return 0;
    return strcmp(name, WFS_USUAL_SECONDARY) == 0 ? 2 : 1;
}

static void note(search *self, const char *path)
{
    int merit = merit_of(self, path);
    if (!self->found++ || merit > self->best_merit) {
        free(self->best);
        self->names.failed |= !(self->best = strdup(path));
        self->best_merit = merit;
        self->equals = 0;
    }
    self->equals += merit == self->best_merit;
    const char *name = wfs_path_within(path, self->top) ? path + strlen(self->top) : path;
    if (self->found <= MAX_LISTED + 1)
        wfs_text_printf(&self->names, "%s%s", self->found > 1 ? ", " : "",
                        self->found > MAX_LISTED ? "..." : name + (name != path && *name == '/'));
}

/* The snapshot that refs/main names, if LISTING is of a repository's snapshots; else NULL. */
static const wfs_dirent *main_snapshot(const wfs_listing *listing, const char *mirror)
{
    if (!wfs_has_suffix(listing->directory, "/snapshots"))
        return NULL;
    char revision[WFS_REVISION_SIZE];
    WFS_AUTOFREE char *path = wfs_format("%s/../refs/main", mirror ? mirror : listing->directory);
    if (!wfs_hub_read_revision(listing->store, path, revision))
        return NULL;
    return wfs_listing_find(listing, revision);
}

static void search_below(search *self, const wfs_spot *directory, int levels);

/* Where each checkpoint is a directory, one that is met as such is secondary, or its parent
 * would have stood for a checkpoint. */
static void search_at(search *self, const char *path, int levels)
{
    WFS_AUTO(wfs_spot) spot = {0};
    wfs_error error;
    int result = self->finder.look(&spot, self->finder.store, path, &error);
    if (result == -EACCES)
        return;
    /* A broken or ambiguous model counts, so that another is never taken in its place. */
    if (result < 0 || spot.is_checkpoint) {
        bool is_secondary = spot.mirror && strcmp(spot.path, path) == 0;
        if (is_secondary == self->for_secondary)
            note(self, path);
    } else if (levels + self->for_secondary > 0) {
        search_below(self, &spot, levels);
    }
}

static void note_files(search *self, const wfs_catalog *catalog)
{
    for (size_t i = 0; i < catalog->count; i++) {
        WFS_AUTOFREE char *path =
            wfs_path_join(catalog->listing.directory, catalog->filesets[i]->name);
        self->names.failed |= !path;
        if (path)
            note(self, path);
    }
}

static void search_below(search *self, const wfs_spot *directory, int levels)
{
    WFS_AUTO(wfs_catalog) catalog = {0};
    const wfs_listing *listing = &catalog.listing;
    wfs_scope scope = {.store = self->finder.store};
    int result;
    if (self->for_secondary && !directory->mirror)
        result = wfs_catalog_read(&catalog, directory->path, &scope, NULL);
    else
        result = wfs_listing_read(&catalog.listing, directory->path, &scope, NULL);
    if (result < 0)
        return;
    note_files(self, &catalog);
    if (!levels && !directory->mirror)
        return;
    const wfs_dirent *only = main_snapshot(listing, directory->mirror);
    /* Ollama's blobs are better known by their manifests. */
    if (self->for_secondary && wfs_listing_find(listing, "blobs") && !only)
        only = wfs_listing_find(listing, "manifests");
    for (size_t i = 0; i < listing->count && (self->for_secondary || self->found <= MAX_LISTED);
         i++) {
        const wfs_dirent *entry = &listing->entries[i];
        if (!wfs_is_worth_entering(&catalog, entry) || entry->name[0] == '.' ||
            (only && entry != only))
            continue;
        if (++self->directories > MAX_DIRECTORIES)
            return;
        WFS_AUTOFREE char *path = wfs_path_join(directory->path, entry->name);
        self->names.failed |= !path;
        if (path)
            search_at(self, path, levels - 1);
    }
}

typedef enum wanted {
    PRIMARY,
    SECONDARY_MODEL,
    SECONDARY_OR_STATE,
} wanted;

/* Leaves SPOT as it is if there is none. */
static int choose(const finder *f, wfs_spot *spot, wanted kind, int levels, bool *is_cut_short,
                  wfs_error *error)
{
    WFS_AUTO(search) below = {*f, spot->path, kind != PRIMARY};
    search_below(&below, spot, levels);
    *is_cut_short = below.directories > MAX_DIRECTORIES;
    if (below.names.failed)
        return wfs_fail_memory(error);
    if (kind == SECONDARY_MODEL && !below.best_merit)
        return 0;
    if (below.equals > 1)
        return wfs_fail(error, EINVAL, "%s: it holds several models; name one of %s", spot->path,
                        below.names.data);
    if (!below.found || *is_cut_short)
        return 0;
    int result = f->look(spot, f->store, below.best, error);
    if (result < 0) {
        wfs_spot_clear(spot);
        spot->path = WFS_STEAL(below.best);
        return result;
    }
    if (spot->is_checkpoint)
        return 0;
    /* A distributed checkpoint is a directory, and is found inside itself too. */
    return choose(f, spot, SECONDARY_OR_STATE, 0, is_cut_short, error);
}

static void mention(void *text, const char *name, const char *message)
{
    if (!((wfs_text *)text)->length)
        wfs_text_printf(text, " that can be served: %s is %s", name, message);
}

int wfs_search(wfs_spot *spot, wfs_store *store, const char *path, wfs_spot_looker *look,
               wfs_error *error)
{
    finder f = {store, look};
    bool is_cut_short = false;
    bool ignored;
    if (!spot->is_checkpoint)
        WFS_TRY(choose(&f, spot, PRIMARY, MAX_LEVELS, &is_cut_short, error));
    if (!spot->is_checkpoint)
        WFS_TRY(choose(&f, spot, SECONDARY_MODEL, 0, &ignored, error));
    if (!spot->is_checkpoint && !is_cut_short)
        WFS_TRY(choose(&f, spot, SECONDARY_OR_STATE, MAX_LEVELS, &is_cut_short, error));
    if (spot->is_checkpoint)
        return 0;
    if (is_cut_short)
        return wfs_fail(error, E2BIG,
                        "%s: too many directories to search; name the model's own, or list them "
                        "with `weightfsctl ls --all`",
                        path);
    WFS_AUTO(wfs_text) unread = {0};
    wfs_unread_list(store, spot->mirror ? spot->mirror : spot->path, true, mention, &unread);
    return wfs_fail(error, ENOENT, "%s: it holds no checkpoint%s", path,
                    unread.data ? unread.data : "");
}

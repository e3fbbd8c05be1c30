/* Finding the one model below a directory that holds no primary model itself.
 *
 * Primary checkpoints are looked for first. Only if there is none do secondary ones count: those in
 * the directory itself, or else those below it. Training state comes last of all. */
#include <string.h>

#include "base/path.h"
#include "base/text.h"
#include "discover/grouping.h"
#include "format/files/file_name.h"
#include "format/files/unread.h"
#include "lib/locate/location.h"

/* Enough for a Hub cache: a repository, snapshots, a revision, and a folder in that. */
#define MAX_LEVELS 4
/* A PATH such as / is a mistake, which should be answered at once. */
#define MAX_DIRECTORIES 500
/* As many as a message has room for. */
#define MAX_LISTED 6

typedef struct search {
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
    return strcmp(name, "model.onnx") == 0 ? 2 : 1;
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
static const wfs_dirent *main_snapshot(const wfs_listing *listing, bool in_mount)
{
    if (!wfs_has_suffix(listing->directory, "/snapshots"))
        return NULL;
    char revision[WFS_REVISION_SIZE];
    WFS_AUTOFREE char *mirror =
        in_mount ? wfs_location_in_view(listing->directory, "aligned") : NULL;
    WFS_AUTOFREE char *path = wfs_format("%s/../refs/main", mirror ? mirror : listing->directory);
    return wfs_hub_read_revision(path, revision) ? wfs_listing_find(listing, revision) : NULL;
}

static void search_below(search *self, const wfs_location *directory, int levels);

/* In a mount each checkpoint is a directory. One that is met as such is secondary, or its parent
 * would have stood for a checkpoint. */
static void search_at(search *self, const char *path, int levels)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    wfs_error error;
    int result = wfs_location_look(&location, path, &error);
    /* A broken or ambiguous model counts, so that another is never taken in its place. */
    if (result < 0 ? result != -EACCES : wfs_location_is_checkpoint(&location)) {
        bool is_secondary = location.in_mount && strcmp(location.path, path) == 0;
        if (is_secondary == self->for_secondary)
            note(self, path);
    } else if (result == 0 && levels + self->for_secondary > 0) {
        search_below(self, &location, levels);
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

static void search_below(search *self, const wfs_location *directory, int levels)
{
    WFS_AUTO(wfs_catalog) catalog = {0};
    const wfs_listing *listing = &catalog.listing;
    if ((self->for_secondary && !directory->in_mount
             ? wfs_catalog_read(&catalog, directory->path, &(wfs_scope){0}, NULL)
             : wfs_listing_read(&catalog.listing, directory->path, &(wfs_scope){0}, NULL)) < 0)
        return;
    note_files(self, &catalog);
    if (!levels && !directory->in_mount)
        return;
    const wfs_dirent *only = main_snapshot(listing, directory->in_mount);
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

/* Leaves LOCATION as it is if there is none. */
static int choose(wfs_location *location, wanted kind, int levels, bool *is_cut_short,
                  wfs_error *error)
{
    WFS_AUTO(search) below = {location->path, kind != PRIMARY};
    search_below(&below, location, levels);
    *is_cut_short = below.directories > MAX_DIRECTORIES;
    if (below.names.failed)
        return wfs_fail_memory(error);
    if (kind == SECONDARY_MODEL && !below.best_merit)
        return 0;
    if (below.equals > 1)
        return wfs_fail(error, EINVAL, "%s: it holds several models; name one of %s",
                        location->path, below.names.data);
    if (!below.found || *is_cut_short)
        return 0;
    WFS_TRY(wfs_location_look(location, below.best, error));
    /* A distributed checkpoint is a directory, and is found inside itself too. */
    return wfs_location_is_checkpoint(location)
               ? 0
               : choose(location, SECONDARY_OR_STATE, 0, is_cut_short, error);
}

static void mention(void *text, const char *name, const char *message)
{
    if (!((wfs_text *)text)->length)
        wfs_text_printf(text, " that can be served: %s is %s", name, message);
}

static int fail_empty(const wfs_location *location, const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_text) unread = {0};
    WFS_AUTOFREE char *mirror =
        location->in_mount ? wfs_location_in_view(location->path, "aligned") : NULL;
    wfs_unread_list(mirror ? mirror : location->path, true, mention, &unread);
    return wfs_fail(error, ENOENT, "%s: it holds no checkpoint%s", path,
                    unread.data ? unread.data : "");
}

static int find(wfs_location *location, const char *path, wfs_error *error)
{
    bool is_cut_short = false;
    bool ignored;
    WFS_TRY(wfs_location_look(location, path, error));
    if (!wfs_location_is_checkpoint(location))
        WFS_TRY(choose(location, PRIMARY, MAX_LEVELS, &is_cut_short, error));
    if (!wfs_location_is_checkpoint(location))
        WFS_TRY(choose(location, SECONDARY_MODEL, 0, &ignored, error));
    if (!wfs_location_is_checkpoint(location) && !is_cut_short)
        WFS_TRY(choose(location, SECONDARY_OR_STATE, MAX_LEVELS, &is_cut_short, error));
    if (wfs_location_is_checkpoint(location))
        return 0;
    if (is_cut_short)
        return wfs_fail(error, EINVAL, "%s: too many directories to search; name the model's own",
                        path);
    return fail_empty(location, path, error);
}

int wfs_location_find(wfs_location *location, const char *path, wfs_error *error)
{
    int result = find(location, path, error);
    WFS_AUTOFREE char *cached = result == -ENOENT ? wfs_hub_find(path) : NULL;
    return cached ? find(location, cached, error) : result;
}

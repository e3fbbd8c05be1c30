#include "discover/members.h"

#include "base/path.h"
#include "format/derived/config.h"
#include "format/derived/lora/adapter.h"
#include "format/derived/steps.h"
#include "format/files/file_name.h"
#include "format/safetensors/based.h"
#include "source/stores/hub/home.h"
#include "source/stores/remote_store.h"

/* In a derivation and all that it leads to. */
#define MAX_ADDS 2048

/* What one listing has found, so that no index or derivation is read again for each `add`. */
typedef struct findings {
    size_t adds;
    struct finding {
        wfs_fileset *member;
        size_t adds; /* that it has itself */
    } * all;
    size_t count;
    wfs_table by_key;
    wfs_pool keys;
} findings;

static void findings_clear(findings *f)
{
    for (size_t i = 0; i < f->count; i++)
        wfs_fileset_unref(f->all[i].member);
    free(f->all);
    wfs_table_clear(&f->by_key);
    wfs_pool_clear(&f->keys);
}

/* The derivations that lead to the present one, and that itself. */
struct wfs_trail {
    const struct wfs_trail *up;
    const char *path;
    size_t depth;
    findings *findings;
    wfs_catalog_reader *read_catalog;
    bool reads_configs; /* the models', which then count among the files */
    bool wants_adapter; /* in the present step */
    bool is_shared;     /* other users will see the result */
};

/* Where one step's path leads. */
typedef struct target {
    const char *from; /* the derivation's real directory */
    wfs_scope scope;  /* for a look at it */
    char *relative;   /* its directory, from there, with a slash at the end unless it is empty */
    char *folder;     /* the same below SOURCE */
    char real[PATH_MAX];
    const char *name; /* in it; NULL for the directory itself */
    bool is_missing;
    bool is_private_cache; /* it lies in the Hub's cache, and only the cache's user will see it */
} target;

static void target_clear(target *t)
{
    free(t->relative);
    free(t->folder);
}

/* FOLDER and then PATH without "." and "..", with a slash after each name. NULL if that climbs out.
 */
static char *follow_names(const char *folder, const char *path, bool *has_failed)
{
    WFS_AUTO(wfs_text) out = {0};
    wfs_text_puts(&out, folder);
    for (size_t length; *(path += strspn(path, "/")) && !out.failed; path += length) {
        length = strcspn(path, "/");
        if (length == 2 && strncmp(path, "..", 2) == 0) {
            if (!out.length)
                return NULL;
            const char *slash = memrchr(out.data, '/', out.length - 1);
            out.length = slash ? (size_t)(slash + 1 - out.data) : 0;
            wfs_text_extend(&out, 0);
        } else if (length != 1 || *path != '.') {
            wfs_text_printf(&out, "%.*s/", (int)length, path);
        }
    }
    *has_failed = out.failed;
    return wfs_text_take(&out);
}

/* A mount may go where SOURCE itself lies, and where the same path leads when it is read as a path
 * below SOURCE. Nothing else may show, not even whether it exists. */
static int confine(target *t, const wfs_scope *scope, const char *path, int *missing,
                   wfs_error *error)
{
    bool has_failed = false;
    char seen[PATH_MAX];
    t->folder = follow_names(scope->folder, t->relative, &has_failed);
    if (has_failed)
        return wfs_fail_memory(error);
    int unseen = t->folder ? wfs_dirent_look(scope->top, t->folder, &t->scope, seen).error : 0;
    if (t->folder && !unseen && !*missing && strcmp(seen, t->real) == 0)
        return 0;
    if (!*missing && wfs_path_within(t->real, scope->top)) {
        const char *below = t->real + strlen(scope->top);
        free(t->folder);
        t->folder = follow_names("", below, &has_failed);
        return t->folder ? 0 : wfs_fail_memory(error);
    }
    if ((*missing = unseen))
        return 0;
    return wfs_fail(error, EIO,
                    "%s lies outside the mount's SOURCE; mount a directory that holds both, "
                    "or put a link to it there",
                    path);
}

/* The same path from the real DIRECTORY. */
static char *relative_to(const char *directory, const char *path)
{
    WFS_AUTO(wfs_text) out = {0};
    for (const char *at = directory; *path == '/' && directory[1] && (at = strchr(at, '/')); at++)
        wfs_text_puts(&out, "../");
    wfs_text_puts(&out, path + strspn(path, "/"));
    return wfs_text_take(&out);
}

static int fail_missing(target *t, const char *path, int code, wfs_error *error)
{
    t->is_missing = code == ENOENT;
    return wfs_fail(error, EIO, "%s: %s%s", path,
                    code == EXDEV ? "it lies in the mount itself; name its source" : strerror(code),
                    strchr(path, '\\') ? "; directories are separated by /" : "");
}

static int find_directory(target *t, const char *path, const wfs_scope *scope, wfs_error *error)
{
    WFS_AUTOFREE char *whole = relative_to(t->from, path);
    if (!whole)
        return wfs_fail_memory(error);
    if (!*path)
        return wfs_fail(error, EIO, "the path is empty");
    bool is_directory = S_ISDIR(wfs_dirent_look(t->from, whole, &t->scope, NULL).mode);
    const char *last = wfs_path_name(path);
    t->name = is_directory || !*last ? NULL : last;
    int length = (int)(strlen(whole) - (t->name ? strlen(last) : 0));
    t->relative =
        wfs_format("%.*s%s", length, whole, length && whole[length - 1] != '/' ? "/" : "");
    if (!t->relative)
        return wfs_fail_memory(error);
    int missing = wfs_dirent_look(t->from, t->relative, &t->scope, t->real).error;
    if (scope->top && t->is_private_cache) {
        /* A derivation that was downloaded with the model stays inside its directory. */
        t->scope.top = t->real;
        if (!(t->folder = strdup("")))
            return wfs_fail_memory(error);
    } else if (scope->top) {
        WFS_TRY(confine(t, scope, path, &missing, error));
    }
    t->scope.folder = t->folder;
    return missing ? fail_missing(t, path, missing, error) : 0;
}

/* The directory's primary model, or else its only other one. */
static ptrdiff_t choose(const wfs_catalog *catalog, wfs_error *error)
{
    ptrdiff_t usual = wfs_catalog_find(catalog, WFS_USUAL_SECONDARY);
    if (wfs_catalog_has_primary(catalog) || !catalog->count)
        return wfs_catalog_choose(catalog, error);
    if (catalog->count == 1 || usual >= 0)
        return catalog->count == 1 ? 0 : usual;
    return wfs_fail(error, EIO, "%s: it holds several checkpoints; name one",
                    catalog->listing.directory);
}

/* Its directory may hold a whole model too, or the edit that merges it. */
static ptrdiff_t choose_adapter(const wfs_catalog *catalog, wfs_error *error)
{
    ptrdiff_t found = wfs_catalog_find(catalog, "adapter_model.safetensors");
    if (found < 0)
        found = wfs_catalog_find(catalog, "adapter_model.bin");
    return found < 0 ? choose(catalog, error) : found;
}

/* ONLY is a file that exists, or NULL. */
static wfs_fileset *find_in(target *t, const char *only, const char *name, wfs_error *error)
{
    WFS_AUTO(wfs_catalog) catalog = {0};
    t->scope.only = only;
    if (t->scope.trail->read_catalog(&catalog, t->real, &t->scope, error) < 0)
        return NULL;
    ptrdiff_t found;
    if (name)
        found = wfs_catalog_owner(&catalog, name, error);
    else if (t->scope.trail->wants_adapter)
        found = choose_adapter(&catalog, error);
    else
        found = choose(&catalog, error);
    return found < 0 ? NULL : wfs_fileset_ref(catalog.filesets[found]);
}

/* A derivation among the files is followed only once it is named, so one that is chosen is found
 * again. */
static wfs_fileset *find_member(target *t, const char *path, wfs_error *error)
{
    wfs_dirent file = t->name ? wfs_dirent_look(t->real, t->name, &t->scope, NULL)
                              : (wfs_dirent){.error = ENOENT};
    const char *only = !file.error || file.is_link ? t->name : NULL;
    WFS_AUTOPTR(wfs_fileset) member = find_in(t, only, t->name, error);
    if (!member && t->name && !only && error->code == ENOENT)
        fail_missing(t, path, ENOENT, error);
    if (!member || !member->is_derived || (only && strcmp(only, member->files->name) == 0))
        return WFS_STEAL(member);
    return find_in(t, member->files->name, member->files->name, error);
}

/* The key has all that the result depends on, for a derivation too. */
static wfs_fileset *find_once(target *t, const char *path, wfs_error *error)
{
    const struct wfs_trail *trail = t->scope.trail;
    findings *f = trail->findings;
    WFS_AUTO(wfs_text) key = {0};
    wfs_text_printf(&key, "%zu %d %d %s%c%s%c%s", trail->depth, trail->reads_configs,
                    trail->wants_adapter, t->real, '\0', t->name ? t->name : "", '\0',
                    t->folder ? t->folder : "");
    if (key.failed)
        return wfs_fail_memory_null(error);
    uint32_t known = wfs_table_get(&f->by_key, key.data, key.length);
    if (known != WFS_ABSENT) {
        f->adds += f->all[known].adds;
        return wfs_fileset_ref(f->all[known].member);
    }
    size_t before = f->adds;
    WFS_AUTOPTR(wfs_fileset) member = find_member(t, path, error);
    if (!member)
        return NULL;
    const char *kept = wfs_pool_copy(&f->keys, key.data, key.length);
    if (!kept || !WFS_APPEND(f->all, f->count, (struct finding){member, f->adds - before}))
        return wfs_fail_memory_null(error);
    wfs_fileset_ref(member);
    if (!wfs_table_set(&f->by_key, kept, key.length, (uint32_t)f->count - 1))
        return wfs_fail_memory_null(error);
    return WFS_STEAL(member);
}

static int add_file(wfs_index *index, const target *t, const char *name, wfs_error *error)
{
    WFS_AUTOFREE char *path = wfs_format("%s%s", t->relative, name);
    return path ? wfs_index_add_own(index, wfs_slice_of(path), t->from, error)
                : wfs_fail_memory(error);
}

static int add_if_there(wfs_index *index, const target *t, const char *name, wfs_error *error)
{
    if (!S_ISREG(wfs_dirent_look(t->real, name, &t->scope, NULL).mode))
        return 0;
    return add_file(index, t, name, error);
}

static int add_directory(wfs_index *index, const target *t, const char *below, wfs_error *error)
{
    WFS_AUTOFREE char *path = wfs_format("%s%s", t->relative, below);
    const char *kept = path ? wfs_pool_string(&index->pool, path) : NULL;
    return kept && WFS_APPEND(index->directories, index->directory_count, kept)
               ? 0
               : wfs_fail_memory(error);
}

static int check_adds(const struct wfs_trail *trail, wfs_error *error)
{
    if (trail->findings->adds > MAX_ADDS)
        return wfs_fail(error, EIO, "more checkpoints are added than the limit of %d", MAX_ADDS);
    return 0;
}

static int add_member(wfs_index *index, target *t, const char *path, const wfs_scope *scope,
                      wfs_error *error)
{
    const struct wfs_trail *trail = t->scope.trail;
    WFS_TRY(find_directory(t, path, scope, error));
    WFS_TRY(add_directory(index, t, ".", error));
    WFS_AUTOPTR(wfs_fileset) member = find_once(t, path, error);
    if (!member)
        return wfs_fail_with(error, error);
    for (size_t i = 0; i < member->file_count; i++)
        WFS_TRY(add_file(index, t, member->files[i].name, error));
    for (size_t i = 0; i < member->directory_count; i++)
        WFS_TRY(add_directory(index, t, member->directories[i].name, error));
    for (size_t i = 0; trail->reads_configs && i < WFS_COUNT(wfs_config_names); i++)
        WFS_TRY(add_if_there(index, t, wfs_config_names[i], error));
    if (trail->wants_adapter)
        WFS_TRY(add_if_there(index, t, WFS_ADAPTER_CONFIG, error));
    if (member->problem)
        return wfs_fail(error, EIO, "%s", member->problem);
    WFS_TRY(check_adds(trail, error));
    if (!wfs_grow(&index->members, index->member_count, sizeof(wfs_fileset *)))
        return wfs_fail_memory(error);
    index->members[index->member_count++] = WFS_STEAL(member);
    return 0;
}

/* The real path of this process's Hub cache, if the derivation may use it. Where other users look,
 * that must lie in SOURCE: they would otherwise learn what the mounting user has downloaded. */
static bool find_cache(const wfs_scope *scope, char real[PATH_MAX])
{
    WFS_AUTOFREE char *cache = wfs_hub_cache_path();
    WFS_AUTOFREE char *start = cache && *cache != '/' ? getcwd(NULL, 0) : strdup("/");
    if (!cache || !start || !S_ISDIR(wfs_dirent_look(start, cache, scope, real).mode))
        return false;
    return !scope->trail->is_shared || wfs_path_within(real, scope->top);
}

/* Even that a model is not there is only for those who may look into the CACHE. */
static int add_cache(wfs_index *index, const char *from, const char *cache, wfs_error *error)
{
    WFS_AUTO(target) t = {.relative = relative_to(from, cache)};
    return t.relative ? add_directory(index, &t, "/.", error) : wfs_fail_memory(error);
}

/* The file that names the revision counts among the files, so that another makes a new version. */
static int add_revision(wfs_index *index, const target *t, const char *cache, const char *path,
                        wfs_error *error)
{
    const char *snapshots = strstr(path + strlen(cache), "/snapshots/");
    if (!snapshots)
        return 0;
    WFS_AUTOFREE char *file = wfs_format("%.*s/refs/main", (int)(snapshots - path), path);
    WFS_AUTOFREE char *relative = file ? relative_to(t->from, file) : NULL;
    if (!relative)
        return wfs_fail_memory(error);
    return wfs_index_add_own(index, wfs_slice_of(relative), t->from, error);
}

static bool may_be_id(const char *path)
{
    return *path != '/' && *path != '.' && !strstr(path, "..") && !strchr(path, '\\');
}

/* PATH is a Hub id only if it names nothing beside the derivation, whose DIRECTORY that is. INNER
 * is the scope for what it leads to. */
static int add_path(wfs_index *index, const char *directory, const char *path,
                    const wfs_scope *scope, const wfs_scope *inner, wfs_error *error)
{
    const struct wfs_trail *trail = inner->trail;
    if (wfs_is_url(path))
        return wfs_fail(error, EIO,
                        "an edit cannot name a URL; put the edit beside the files, or add the "
                        "directory that `weightfsctl fetch` prints");
    trail->findings->adds++;
    WFS_TRY(check_adds(trail, error));
    WFS_AUTO(target) local = {directory, *inner};
    int result = add_member(index, &local, path, scope, error);
    /* A file from elsewhere never leads to one on this machine. */
    if (result == 0 || scope->store || !local.is_missing || !may_be_id(path))
        return result;
    char cache[PATH_MAX];
    WFS_AUTO(target) t = {directory, *inner, .is_private_cache = !trail->is_shared};
    WFS_AUTOFREE char *cached = NULL;
    if (find_cache(inner, cache)) {
        WFS_TRY(add_cache(index, directory, cache, error));
        cached = wfs_hub_find_in(cache, path);
    }
    if (!cached)
        return wfs_fail(error, EIO, "%s, nor is it a model in %s", error->message,
                        trail->is_shared
                            ? "a Hub cache inside SOURCE, the only kind that a shared mount reads"
                            : "the Hub's cache");
    WFS_TRY(add_revision(index, &t, cache, cached, error));
    return add_member(index, &t, cached, scope, error);
}

static int add_base(wfs_index *index, wfs_source *source, const char *directory,
                    const wfs_scope *scope, const wfs_scope *inner, wfs_error *error)
{
    WFS_AUTOFREE char *path = NULL;
    WFS_TRY(wfs_base_path_read(source, &path, error));
    if (wfs_is_url(path))
        return wfs_fail(error, EIO, "%s: a base cannot be a URL; give its path from there",
                        wfs_source_path(source));
    int result = add_path(index, directory, path, scope, inner, error);
    if (result != -EIO)
        return result;
    return wfs_fail(error, EIO, "%s: the base that it names cannot be used: %s",
                    wfs_source_path(source), error->message);
}

int wfs_members_list(wfs_catalog_reader *read_catalog, wfs_source *source, const wfs_scope *scope,
                     wfs_index *index, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    const struct wfs_trail *up = scope->trail;
    WFS_AUTO(findings) found = {0};
    struct wfs_trail trail = {up,
                              path,
                              up ? up->depth + 1 : 1,
                              up ? up->findings : &found,
                              read_catalog,
                              up && up->reads_configs,
                              .is_shared = up ? up->is_shared : scope->top && scope->shared};
    bool names_base = strcmp(wfs_path_name(path), WFS_BASE_FILE) == 0;
    /* A packed base that lies beside its differences is not one of them. */
    if (names_base && up && strcmp(up->path, path) == 0)
        return 0;
    for (const struct wfs_trail *above = up; above; above = above->up)
        if (strcmp(above->path, path) == 0)
            return wfs_fail(error, EIO, "%s is made from itself, which is a cycle", path);
    if (trail.depth > WFS_MAX_NESTING)
        return wfs_fail(error, EIO, "edits and differences nest deeper than the limit of %d",
                        WFS_MAX_NESTING);
    WFS_AUTOFREE char *directory = wfs_path_parent(path);
    if (!directory)
        return wfs_fail_memory(error);
    wfs_scope inner = {
        .store = scope->store, .fence = scope->fence, .top = scope->top, .trail = &trail};
    if (names_base)
        return add_base(index, source, directory, scope, &inner, error);
    WFS_AUTO(wfs_derivation) derivation = {0};
    WFS_TRY(wfs_derivation_read(&derivation, source, error));
    for (size_t i = 0; i < derivation.count; i++) {
        wfs_step_kind kind = derivation.steps[i].kind;
        trail.reads_configs |=
            kind == WFS_STEP_DEQUANTIZE || kind == WFS_STEP_AVERAGE || kind == WFS_STEP_MERGE;
    }
    for (size_t i = 0; i < derivation.count; i++) {
        const wfs_step *step = &derivation.steps[i];
        trail.wants_adapter = step->kind == WFS_STEP_MERGE;
        for (size_t k = 0; k < wfs_step_path_count(step); k++)
            if (add_path(index, directory, wfs_step_path(step, k), scope, &inner, error) < 0)
                return wfs_fail_at_step(path, i, error);
    }
    return 0;
}

#include "source/store.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "base/path.h"

struct wfs_store {
    wfs_refs refs;
    const wfs_store_kind *kind;
    void *self;
    char root[];
};

wfs_store *wfs_store_new(const wfs_store_kind *kind, void *self, const char *root)
{
    assert(strstr(root, "://") && !wfs_has_suffix(root, "/"));
    wfs_store *store = malloc(sizeof(*store) + strlen(root) + 1);
    if (!store) {
        kind->free(self);
        return NULL;
    }
    *store = (wfs_store){.refs = 1, .kind = kind, .self = self};
    memcpy(store->root, root, strlen(root) + 1);
    return store;
}

wfs_store *wfs_store_ref(wfs_store *store)
{
    if (store)
        wfs_refs_take(&store->refs);
    return store;
}

void wfs_store_unref(wfs_store *store)
{
    if (!store || !wfs_refs_drop(&store->refs))
        return;
    store->kind->free(store->self);
    free(store);
}

void *wfs_store_self(const wfs_store *store, const wfs_store_kind *kind)
{
    return store && store->kind == kind ? store->self : NULL;
}

/* Sets REAL to PATH without ".", ".." and doubled slashes. Such a store has no links, so the text
 * decides. */
static int make_real(const wfs_store *store, const char *path, char real[PATH_MAX],
                     wfs_error *error)
{
    if (strlen(path) >= PATH_MAX)
        return wfs_fail(error, ENAMETOOLONG, "%s: a path in it is too long", store->root);
    if (!wfs_path_within(path, store->root))
        return wfs_fail(error, EACCES, "%s: it lies outside %s", path, store->root);
    char *top = stpcpy(real, store->root);
    char *end = top;
    const char *name = path + strlen(store->root);
    for (size_t length; *(name += strspn(name, "/")); name += length) {
        length = strcspn(name, "/");
        if (length == 2 && memcmp(name, "..", 2) == 0) {
            if (end == top)
                return wfs_fail(error, EACCES, "%s: it lies outside %s", path, store->root);
            end = memrchr(top, '/', (size_t)(end - top));
        } else if (length != 1 || *name != '.') {
            *end++ = '/';
            end = mempcpy(end, name, length);
        }
    }
    *end = '\0';
    return 0;
}

static const char *below_root(const wfs_store *store, const char *real)
{
    const char *rest = real + strlen(store->root);
    return *rest ? rest + 1 : rest;
}

static int look_at_path(wfs_store *store, const char *path, wfs_file_status *entry,
                        char real[PATH_MAX], wfs_error *error)
{
    *entry = (wfs_file_status){.uid = geteuid(), .gid = getegid()};
    WFS_TRY(make_real(store, path, real, error));
    return store->kind->look(store->self, below_root(store, real), entry, error);
}

void wfs_store_forget(wfs_store *store)
{
    if (store && store->kind->forget)
        store->kind->forget(store->self);
}

int wfs_store_list(wfs_store *store, const char *directory, wfs_text *names, wfs_error *error)
{
    if (store) {
        char real[PATH_MAX];
        WFS_TRY(make_real(store, directory, real, error));
        WFS_TRY(store->kind->list(store->self, below_root(store, real), names, error));
    } else {
        WFS_TRY(wfs_local_list(directory, names, error));
    }
    return wfs_text_extend(names, 0) ? 0 : wfs_fail_memory(error);
}

wfs_file_status wfs_store_look(wfs_store *store, const char *directory, const char *name,
                               const wfs_bounds *bounds, char real[PATH_MAX])
{
    static const wfs_bounds none;
    if (!store)
        return wfs_local_look(directory, name, bounds ? bounds : &none, real);
    char path[PATH_MAX];
    if (snprintf(path, sizeof(path), "%s/%s", directory, name) >= (int)sizeof(path))
        return (wfs_file_status){.error = ENAMETOOLONG};
    char unwanted[PATH_MAX];
    wfs_file_status entry;
    wfs_error ignored;
    int result = look_at_path(store, path, &entry, real ? real : unwanted, &ignored);
    return result < 0 ? (wfs_file_status){.error = -result} : entry;
}

int wfs_store_explain(wfs_store *store, const char *path, int code, wfs_error *error)
{
    char real[PATH_MAX];
    wfs_file_status entry;
    if (store && look_at_path(store, path, &entry, real, error) == -code)
        return -code;
    return wfs_fail(error, code, "%s: %s", path, strerror(code));
}

char *wfs_store_path(const wfs_store *store, const char *directory, const char *name)
{
    if (!store)
        return wfs_path_from(directory, name);
    char real[PATH_MAX];
    WFS_AUTOFREE char *path = wfs_path_join(directory, name);
    if (path && make_real(store, path, real, NULL) == 0)
        return strdup(real);
    return WFS_STEAL(path);
}

static void release_store(void *store)
{
    wfs_store_unref(store);
}

wfs_store *wfs_store_of(const wfs_source *source)
{
    return wfs_source_owner(source);
}

wfs_source *wfs_store_source(wfs_store *store, const char *path, const wfs_stamp *stamp,
                             wfs_error *error)
{
    if (!store) {
        wfs_source *source = wfs_source_new(path, stamp);
        return source ? source : wfs_fail_memory_null(error);
    }
    char real[PATH_MAX];
    if (make_real(store, path, real, error) < 0)
        return NULL;
    wfs_source *source =
        store->kind->source(store->self, below_root(store, real), real, stamp, error);
    if (source)
        wfs_source_set_owner(source, wfs_store_ref(store), release_store);
    return source;
}

wfs_source *wfs_store_find(wfs_store *store, const char *path, wfs_error *error)
{
    if (!store)
        return wfs_source_find(path, error);
    char real[PATH_MAX];
    wfs_file_status entry;
    if (look_at_path(store, path, &entry, real, error) < 0)
        return NULL;
    if (!S_ISREG(entry.mode))
        return wfs_fail_null(error, EINVAL, "%s: not a regular file", path);
    return wfs_store_source(store, real, &entry.stamp, error);
}

int wfs_store_resolve(wfs_store *store, const char *path, char real[PATH_MAX], wfs_error *error)
{
    if (store) {
        wfs_file_status entry;
        WFS_TRY(look_at_path(store, path, &entry, real, error));
        return (int)entry.mode;
    }
    struct stat status;
    if (stat(path, &status) < 0 || !realpath(path, real))
        return wfs_fail(error, errno, "%s: %m", path);
    return (int)status.st_mode;
}

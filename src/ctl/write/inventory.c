#include "ctl/write/inventory.h"

#include <dirent.h>
#include <string.h>

#include "base/hash.h"
#include "base/path.h"
#include "base/size.h"
#include "ctl/write/outputs.h"
#include "discover/hub.h"
#include "lib/locate/location.h"

/* The directories on the way to an item. The walk is our own, since glibc's fts_open crashes when
 * memory runs out. */
typedef struct ancestor {
    const struct stat *status;
    const struct ancestor *parent;
} ancestor;

void wfs_inventory_clear(wfs_inventory *inventory)
{
    for (size_t i = 0; i < inventory->count; i++)
        free(inventory->items[i].path);
    free(inventory->items);
    free(inventory->top);
    wfs_store_unref(inventory->store);
}

bool wfs_inventory_has(const wfs_inventory *inventory, const char *path)
{
    if (inventory->store)
        return !wfs_store_look(inventory->store, path, ".", NULL, NULL).error;
    struct stat status;
    return lstat(path, &status) == 0;
}

int wfs_item_check(const wfs_item *item, wfs_error *error)
{
    if (!item->problem)
        return 0;
    return wfs_fail(error, item->problem, "%s: %s", item->path,
                    item->why ? item->why : strerror(item->problem));
}

static bool is_same(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static void identify(wfs_item *item, const struct stat *status)
{
    item->identity = (wfs_file_identity){wfs_stamp_of(status)};
    if (status->st_nlink > 1)
        return;
    WFS_AUTOFREE char *real = realpath(item->path, NULL);
    if (real)
        item->identity.place = wfs_hash_string(0, real);
    else
        item->problem = errno;
}

static void describe(wfs_item *item, const ancestor *parent, struct stat *status)
{
    if (stat(item->path, status) < 0) {
        item->problem = errno;
        if (errno == ENOENT && lstat(item->path, status) == 0)
            item->why = "a dangling link";
        return;
    }
    item->mode = status->st_mode;
    if (S_ISREG(item->mode)) {
        identify(item, status);
    } else if (!S_ISDIR(item->mode)) {
        item->problem = EINVAL;
        item->why = "neither a regular file nor a directory";
    }
    for (; parent && S_ISDIR(item->mode); parent = parent->parent) {
        if (is_same(status, parent->status)) {
            item->problem = ELOOP;
            item->why = "a link to a directory above it";
        }
    }
}

static int is_child(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int compare_entries(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

static bool is_skipped(const wfs_inventory *inventory, const struct stat *directory)
{
    struct stat status;
    return stat(inventory->skipped, &status) == 0 && is_same(&status, directory);
}

/* NULL when memory runs out, as PATH is if it has already. */
static wfs_item *new_item(wfs_inventory *inventory, const char *path, bool is_top)
{
    if (!path || !WFS_APPEND(inventory->items, inventory->count, (wfs_item){0}))
        return NULL;
    wfs_item *item = &inventory->items[inventory->count - 1];
    if (!(item->path = strdup(path)))
        return NULL;
    item->first = inventory->count - 1;
    item->below = is_top ? wfs_path_name(item->path) : item->path + strlen(inventory->top);
    item->below += strspn(item->below, "/");
    return item;
}

/* Adds PATH and all below it. Only the top has no PARENT. */
static int add(wfs_inventory *inventory, const char *path, const ancestor *parent, wfs_error *error)
{
    wfs_item *item = new_item(inventory, path, !parent);
    if (!item)
        return wfs_fail_memory(error);
    struct stat status;
    describe(item, parent, &status);
    if (item->problem || !S_ISDIR(item->mode))
        return 0;

    WFS_AUTOFREE struct dirent **children = NULL;
    bool skips = is_skipped(inventory, &status);
    int count = skips ? 0 : scandir(path, &children, is_child, compare_entries);
    if (count < 0)
        item->problem = errno;
    else if (skips || !parent)
        free(inventory->items[--inventory->count].path);
    int result = 0;
    for (int i = 0; i < count; i++) {
        WFS_AUTOFREE char *child = wfs_path_join(path, children[i]->d_name);
        if (result == 0)
            result = add(inventory, child, &(ancestor){&status, parent}, error);
        free(children[i]);
    }
    return result;
}

/* The same in a store, which has no links. */
static int add_remote(wfs_inventory *inventory, const char *path, wfs_error *error)
{
    bool is_top = path == inventory->top;
    wfs_item *item = new_item(inventory, path, is_top);
    if (!item)
        return wfs_fail_memory(error);
    wfs_file_status status = wfs_store_look(inventory->store, path, ".", NULL, NULL);
    if (status.error)
        return wfs_store_explain(inventory->store, path, status.error, error);
    item->mode = status.mode;
    item->identity.stamp = status.stamp;
    if (!S_ISDIR(item->mode))
        return 0;
    if (is_top)
        free(inventory->items[--inventory->count].path);
    WFS_AUTO(wfs_text) names = {0};
    WFS_TRY(wfs_store_list(inventory->store, path, &names, error));
    for (size_t at = 0; at < names.length; at += strlen(names.data + at) + 1) {
        WFS_AUTOFREE char *child = wfs_path_join(path, names.data + at);
        WFS_TRY(add_remote(inventory, child, error));
    }
    return 0;
}

static int add_top(wfs_inventory *inventory, wfs_error *error)
{
    if (inventory->store)
        return add_remote(inventory, inventory->top, error);
    return add(inventory, inventory->top, NULL, error);
}

/* Of a repository that has no main revision: the snapshot that its model is found in. */
static char *find_snapshot(const char *repository, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    if (wfs_location_find(&location, repository, error) < 0)
        return NULL;
    WFS_AUTOFREE char *marker = wfs_format("/%s/snapshots/", wfs_path_name(repository));
    if (!marker)
        return wfs_fail_memory_null(error);
    const char *found = strstr(location.path, marker);
    if (!found)
        return wfs_fail_null(error, ENOENT, "%s: it has no main revision; name a snapshot's path",
                             repository);
    const char *end = strchrnul(found + strlen(marker), '/');
    char *snapshot = strndup(location.path, (size_t)(end - location.path));
    return snapshot ? snapshot : wfs_fail_memory_null(error);
}

/* An absolute path, whose last link is left for the walk: a file of the Hub's cache keeps its name.
 */
static char *find_top(const char *path, wfs_error *error)
{
    WFS_AUTOFREE char *cached = access(path, F_OK) == 0 ? NULL : wfs_hub_find(path);
    if (cached && strncmp(wfs_path_name(cached), "models--", strlen("models--")) == 0)
        return find_snapshot(cached, error);
    if (cached)
        path = cached;
    char here[PATH_MAX];
    if (access(path, F_OK) < 0 || (*path != '/' && !getcwd(here, sizeof(here)))) {
        wfs_error_set(error, errno, "%s: %m", path);
        wfs_hub_suggest(path, error);
        return NULL;
    }
    char *top = *path == '/' ? strdup(path) : wfs_path_join(here, path);
    return top ? top : wfs_fail_memory_null(error);
}

int wfs_inventory_take(wfs_inventory *inventory, const char *path, const char *skipped,
                       wfs_error *error)
{
    inventory->skipped = skipped;
    WFS_AUTOFREE char *inside = NULL;
    WFS_TRY(wfs_location_store(path, &inventory->store, &inside, error));
    inventory->top = inventory->store ? WFS_STEAL(inside) : find_top(inside, error);
    if (!inventory->top)
        return wfs_fail_with(error, error);
    WFS_TRY(add_top(inventory, error));
    WFS_AUTO(wfs_table) firsts = {0};
    if (!wfs_table_reserve(&firsts, inventory->count))
        return wfs_fail_memory(error);
    for (size_t i = 0; i < inventory->count; i++) {
        wfs_item *item = &inventory->items[i];
        if (S_ISREG(item->mode) && !item->problem)
            item->first = wfs_table_add(&firsts, (const char *)&item->identity,
                                        sizeof(item->identity), (uint32_t)i);
    }
    return 0;
}

/* Outputs that wait below the top are no change to it. NULL after the last. */
static const wfs_item *next_item(const wfs_inventory *inventory, size_t *cursor)
{
    while (*cursor < inventory->count) {
        const wfs_item *item = &inventory->items[(*cursor)++];
        if (!wfs_output_is_hidden(wfs_path_name(item->path)))
            return item;
    }
    return NULL;
}

static int fail_changed(const wfs_item *item, const char *how, wfs_error *error)
{
    return wfs_fail(error, ESTALE,
                    "%s: it was %s meanwhile, so nothing is written; try again when all is at rest",
                    item->path, how);
}

int wfs_inventory_verify(const wfs_inventory *inventory, wfs_error *error)
{
    WFS_AUTO(wfs_inventory) again = {wfs_store_ref(inventory->store), strdup(inventory->top),
                                     inventory->skipped};
    wfs_store_forget(again.store);
    WFS_TRY(add_top(&again, error));
    for (size_t i = 0, k = 0;;) {
        const wfs_item *was = next_item(inventory, &i);
        const wfs_item *is = next_item(&again, &k);
        if (is && is->problem == ENOMEM)
            return wfs_fail_memory(error);
        if (!was)
            return is ? fail_changed(is, "added", error) : 0;
        if (!is || strcmp(was->path, is->path) != 0)
            return is && wfs_inventory_has(inventory, was->path)
                       ? fail_changed(is, "added", error)
                       : fail_changed(was, "removed", error);
        WFS_TRY(wfs_item_check(is, error));
        if (memcmp(&was->identity, &is->identity, sizeof(is->identity)) != 0)
            return fail_changed(was, "changed or replaced", error);
    }
}

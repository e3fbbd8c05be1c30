#include "source/stores/remote_store.h"

#include <stdio.h>
#include <string.h>

#include "base/fork.h"
#include "base/path.h"
#include "base/size.h"
#include "source/http/url.h"

/* One load lists a directory several times, and a mount's refresh is slower than this. */
#define LISTING_SECONDS 1.0

/* Guards the `files` of every site. It is never held across a request. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

WFS_HOLD_ACROSS_FORK(&lock, (void)0)

static const struct scheme {
    const char *prefix;
    int (*open)(const char *url, wfs_site *site, wfs_error *error);
} schemes[] = {
    {"hf://", wfs_hub_open},
    {"s3://", wfs_s3_open},
    {"http://", wfs_web_open},
    {"https://", wfs_web_open},
};

static const struct scheme *scheme_of(const char *url)
{
    for (size_t i = 0; i < WFS_COUNT(schemes); i++)
        if (strncasecmp(url, schemes[i].prefix, strlen(schemes[i].prefix)) == 0)
            return &schemes[i];
    return NULL;
}

bool wfs_is_url(const char *path)
{
    return scheme_of(path) != NULL;
}

char *wfs_path_to_show(const char *path)
{
    if (!wfs_is_url(path))
        return strdup(path);
    /* After a password with a raw / ? or #, there is no telling where the host starts. */
    if (scheme_of(path)->open == wfs_web_open && strchr(wfs_url_path(path), '@'))
        return wfs_format("%s...", scheme_of(path)->prefix);
    return wfs_url_public(path);
}

static char *name_of(const char *root, const char *below)
{
    return *below ? wfs_format("%s/%s", root, below) : strdup(root);
}

/* The length of the path of the directory that BELOW lies in. */
static size_t parent_length(const char *below)
{
    const char *slash = strrchr(below, '/');
    return slash ? (size_t)(slash - below) : 0;
}

static bool is_child(const char *path, const char *directory)
{
    size_t length = strlen(directory);
    return *path && parent_length(path) == length && strncmp(path, directory, length) == 0;
}

/* False if the site has to be asked. */
static bool recall(const wfs_site *site, const char *below, wfs_remote_file *file)
{
    WFS_LOCK(&lock);
    const struct wfs_named_file *known = wfs_remote_files_find(&site->files, below, strlen(below));
    *file = known ? known->file : (wfs_remote_file){.type = WFS_REMOTE_ABSENT};
    if (!site->protocol->look || (known && !known->is_forgotten))
        return true;
    const struct wfs_named_file *parent =
        wfs_remote_files_find(&site->files, below, parent_length(below));
    return parent && parent->listed;
}

static int remember(wfs_site *site, const char *below, const wfs_remote_file *file,
                    wfs_error *error)
{
    WFS_LOCK(&lock);
    return wfs_remote_files_set(&site->files, below, file, error);
}

/* A directory is there only while something lies in it. */
static int remember_listing(wfs_site *site, const char *below, const wfs_remote_files *listing,
                            wfs_error *error)
{
    WFS_LOCK(&lock);
    wfs_remote_files *files = &site->files;
    /* Nothing may fail once the old names are gone, so the new ones go in first. */
    for (size_t i = 0; i < listing->count; i++)
        WFS_TRY(
            wfs_remote_files_set(files, listing->items[i].path, &listing->items[i].file, error));
    for (struct wfs_named_file *at = files->items; at < files->items + files->count; at++)
        if (is_child(at->path, below) &&
            !wfs_remote_files_find(listing, at->path, strlen(at->path)))
            at->file.type = WFS_REMOTE_ABSENT;
    struct wfs_named_file *directory = wfs_remote_files_find(files, below, strlen(below));
    if (directory)
        directory->listed = wfs_now();
    return 0;
}

static int ask_for_listing(wfs_site *site, const char *below, const char *name, wfs_error *error)
{
    WFS_AUTO(wfs_remote_files) listing = {0};
    WFS_TRY(site->protocol->list(site->self, below, name, &listing, error));
    return remember_listing(site, below, &listing, error);
}

/* A name that is no file may be a directory, even where asking for the file is forbidden. */
static int ask(wfs_site *site, const char *below, const char *name, wfs_remote_file *file,
               wfs_error *error)
{
    int result = site->protocol->look(site->self, below, name, file, error);
    if (result == 0)
        return remember(site, below, file, error);
    if (site->protocol->list && (result == -ENOENT || result == -EACCES)) {
        wfs_error failure;
        int listed = ask_for_listing(site, below, name, &failure);
        if (listed < 0 && listed != -EACCES)
            return wfs_fail_with(error, &failure);
        if (listed == 0 && recall(site, below, file) && file->type != WFS_REMOTE_ABSENT)
            return 0;
    }
    if (result == -ENOENT)
        WFS_TRY(remember(site, below, &(wfs_remote_file){.type = WFS_REMOTE_ABSENT}, error));
    return result;
}

static int find(wfs_site *site, const char *below, wfs_remote_file *file, wfs_error *error)
{
    WFS_AUTOFREE char *name = name_of(site->root, below);
    if (!name)
        return wfs_fail_memory(error);
    if (!recall(site, below, file))
        return ask(site, below, name, file, error);
    if (file->type == WFS_REMOTE_ABSENT)
        return wfs_fail(error, ENOENT, "%s: there is no such file or directory", name);
    return 0;
}

static int look(void *self, const char *below, wfs_file_status *entry, wfs_error *error)
{
    wfs_remote_entry found = {.site = self, .below = below};
    WFS_TRY(find(self, below, &found.file, error));
    WFS_TRY(wfs_remote_entry_identify(&found, error));
    entry->mode = found.file.type == WFS_REMOTE_FILE ? S_IFREG | 0400 : S_IFDIR | 0500;
    entry->stamp = found.stamp;
    return 0;
}

static bool has_fresh_listing(const wfs_site *site, const char *below)
{
    WFS_LOCK(&lock);
    const struct wfs_named_file *known = wfs_remote_files_find(&site->files, below, strlen(below));
    return known && known->listed && wfs_now() - known->listed < LISTING_SECONDS;
}

static int list(void *self, const char *below, wfs_text *names, wfs_error *error)
{
    wfs_site *site = self;
    WFS_AUTOFREE char *name = name_of(site->root, below);
    if (!name)
        return wfs_fail_memory(error);
    if (site->protocol->look && !site->protocol->list) {
        /* A name that no file has is sought in its directory, but the user's mistake is the name.
         */
        wfs_remote_file file;
        WFS_TRY(find(site, site->below, &file, error));
        return wfs_fail_unlistable(error, name);
    }
    if (site->protocol->list && !has_fresh_listing(site, below))
        WFS_TRY(ask_for_listing(site, below, name, error));
    WFS_LOCK(&lock);
    const wfs_remote_files *files = &site->files;
    for (size_t i = 0; i < files->count; i++) {
        const char *path = files->items[i].path;
        if (files->items[i].file.type != WFS_REMOTE_ABSENT && is_child(path, below))
            wfs_text_add(names, wfs_path_name(path), strlen(wfs_path_name(path)) + 1);
    }
    return 0;
}

static int check(wfs_site *site, const wfs_remote_version *version, wfs_error *error)
{
    if (!site->protocol->look)
        return 0;
    wfs_remote_file file = {.type = WFS_REMOTE_ABSENT};
    int result = site->protocol->look(site->self, version->below, version->name, &file, error);
    if (result < 0 && result != -ENOENT)
        return result;
    if (result == 0 && file.size == version->file.size &&
        (!file.size || strcmp(file.version, version->file.version) == 0))
        return 0;
    WFS_TRY(remember(site, version->below, &file, error));
    return wfs_fail_replaced(error, version->name);
}

static int find_entry(wfs_site *site, const char *path, const wfs_stamp *stamp,
                      wfs_remote_entry *entry, wfs_error *error)
{
    const char *below = path + strlen(site->root);
    *entry = (wfs_remote_entry){
        .site = site, .check = check, .name = path, .below = below + (*below == '/')};
    WFS_TRY(find(site, entry->below, &entry->file, error));
    WFS_TRY(wfs_remote_entry_identify(entry, error));
    if (entry->file.type != WFS_REMOTE_FILE || entry->stamp.changed != stamp->changed)
        return wfs_fail_replaced(error, path);
    entry->stamp = *stamp;
    return 0;
}

static wfs_source *source(void *self, const char *below, const char *path, const wfs_stamp *stamp,
                          wfs_error *error)
{
    wfs_remote_entry entry;
    if (find_entry(self, path, stamp, &entry, error) < 0)
        return NULL;
    return wfs_remote_source_new(&entry, WFS_REMOTE_READ, error);
}

static void forget(void *self)
{
    wfs_remote_files *files = &((wfs_site *)self)->files;
    WFS_LOCK(&lock);
    for (size_t i = 0; i < files->count; i++) {
        files->items[i].is_forgotten = files->items[i].file.type != WFS_REMOTE_DIRECTORY;
        files->items[i].listed = 0;
    }
}

static void free_site(void *self)
{
    wfs_site_clear(self);
    free(self);
}

WFS_DEFINE_AUTOPTR(wfs_site, free_site)

static const wfs_store_kind kind = {
    .list = list, .look = look, .source = source, .free = free_site, .forget = forget};

const wfs_site *wfs_remote_store_site(const wfs_store *store)
{
    return wfs_store_self(store, &kind);
}

int wfs_remote_store_entry(wfs_store *store, const char *path, const wfs_stamp *stamp,
                           wfs_remote_entry *entry, wfs_error *error)
{
    return find_entry(wfs_store_self(store, &kind), path, stamp, entry, error);
}

int wfs_remote_store_open(const char *url, wfs_store **store, char real[PATH_MAX], wfs_error *error)
{
    *store = NULL;
    WFS_AUTOPTR(wfs_site) site = calloc(1, sizeof(*site));
    if (!site)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_remote_settings_read(&site->settings, error));
    WFS_TRY(scheme_of(url)->open(url, site, error));
    const char *root = site->local_root ? site->local_root : site->root;
    WFS_AUTOFREE char *path = name_of(root, site->below);
    if (!path)
        return wfs_fail_memory(error);
    if (!wfs_is_plain_path(site->below))
        return wfs_fail(error, EINVAL, "%s: a URL's path cannot hold '.', '..' or '//'", path);
    if (snprintf(real, PATH_MAX, "%s", path) >= PATH_MAX)
        return wfs_fail(error, ENAMETOOLONG, "%s: the URL is too long", path);
    if (site->local_root)
        return 0;
    if (!site->folder.path)
        WFS_TRY(wfs_folder_init(&site->folder, root, error));
    WFS_TRY(remember(site, "", &(wfs_remote_file){.type = WFS_REMOTE_DIRECTORY}, error));
    *store = wfs_store_new(&kind, WFS_STEAL(site), root);
    return *store ? 0 : wfs_fail_memory(error);
}

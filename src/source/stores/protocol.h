/* What a protocol supplies to be a store. remote_store.h adds all that they have in common. */
#pragma once

#include <stdlib.h>

#include "source/http/environment.h"
#include "source/http/request_lock.h"
#include "source/stores/fetched/folder.h"

/* One version of a file that is being read. */
typedef struct wfs_remote_version {
    char *name; /* for messages */
    char *below;
    wfs_remote_file file;
    /* The protocol's own: a signed address of the content, or NULL. It is freed with the rest. */
    char *address;
    wfs_request_lock address_lock;
} wfs_remote_version;

/* SELF is the protocol's own state, BELOW a path from the root, and NAME what messages call that.
 * Several threads may call at once. */
typedef struct wfs_protocol {
    /* Asks about a file. NULL if all files were known from the start, and never change. */
    int (*look)(void *self, const char *below, const char *name, wfs_remote_file *file,
                wfs_error *error);
    /* Adds what a directory holds, by whole paths, to FILES. NULL if that cannot be asked. */
    int (*list)(void *self, const char *below, const char *name, wfs_remote_files *files,
                wfs_error *error);
    int (*fetch)(void *self, wfs_remote_version *version, wfs_http_range *range, wfs_error *error);
    /* Appends what, with a file's version and size, stands for its content and no other. */
    void (*identify)(void *self, const char *below, wfs_text *identity);
    void (*free)(void *self);
} wfs_protocol;

/* What a protocol makes of a URL. It owns all of it, even if it was left half made. */
typedef struct wfs_site {
    const wfs_protocol *protocol;
    void *self;
    char *root;  /* as store.h wants it */
    char *below; /* what the URL names */
    wfs_remote_files files;
    wfs_remote_settings settings; /* set before the protocol is asked */
    char *local_root;             /* if not NULL, a directory that stands for the root */
    wfs_folder folder;            /* which only the Hub sets */
} wfs_site;

static inline void wfs_site_clear(wfs_site *site)
{
    if (site->self)
        site->protocol->free(site->self);
    free(site->root);
    free(site->below);
    free(site->local_root);
    wfs_folder_clear(&site->folder);
    wfs_remote_files_clear(&site->files);
}

static inline int wfs_fail_unlistable(wfs_error *error, const char *name)
{
    return wfs_fail(error, ENOTSUP,
                    "%s: a web server's directory cannot be listed; give the URL of the "
                    "checkpoint's file, or of its index",
                    name);
}

/* Each makes SITE from a URL with its scheme. */
int wfs_web_open(const char *url, wfs_site *site, wfs_error *error);
int wfs_hub_open(const char *url, wfs_site *site, wfs_error *error);
int wfs_s3_open(const char *url, wfs_site *site, wfs_error *error);

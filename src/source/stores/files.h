/* What a store has said about its files, by their paths below its root. Not safe to share. */
#pragma once

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "source/http/message.h"

/* In one listing: a directory of S3, or a whole repository of the Hub. */
#define WFS_MAX_LISTED 200000
/* A listing's pages, which may be empty. */
#define WFS_MAX_PAGES 2000

/* Plain data. */
typedef struct wfs_remote_file {
    enum {
        WFS_REMOTE_ABSENT,
        WFS_REMOTE_FILE,
        WFS_REMOTE_DIRECTORY,
    } type;
    enum {
        WFS_VERSION_ETAG,
        WFS_VERSION_DATE,     /* Last-Modified */
        WFS_VERSION_GIT_BLOB, /* the hash that git gives the content */
        WFS_VERSION_SHA256,   /* of the content */
        WFS_VERSION_COMMIT,   /* that it lies in */
    } version_kind;
    char version[160];
    uint64_t size;
    int64_t modified; /* seconds since 1970, or 0 */
} wfs_remote_file;

/* Zero is empty. */
typedef struct wfs_remote_files {
    struct wfs_named_file {
        char *path;
        wfs_remote_file file;
        double listed; /* when a directory's names were asked for, or 0 */
        bool is_forgotten;
    } * items;
    size_t count;
    wfs_table by_path;
} wfs_remote_files;

void wfs_remote_files_clear(wfs_remote_files *files);
/* Borrowed until the next change; NULL if nothing is known. */
struct wfs_named_file *wfs_remote_files_find(const wfs_remote_files *files, const char *path,
                                             size_t length);
/* Sets what PATH is, and makes directories of those above it, unless it is absent. */
int wfs_remote_files_set(wfs_remote_files *files, const char *path, const wfs_remote_file *file,
                         wfs_error *error);
/* The same for an entry of the listing of NAME, within the limit. One that cannot be a path in a
 * tree, such as a key with "//" or "..", is no part of it. */
int wfs_remote_files_add_listed(wfs_remote_files *files, const char *name, const char *path,
                                const wfs_remote_file *file, wfs_error *error);

/* Whether PATH is "", or names that are not empty, "." or "..", with a slash between each two. */
bool wfs_is_plain_path(const char *path);
/* False if VERSION is empty, too long, or could not stand in a header. */
bool wfs_remote_file_set_version(wfs_remote_file *file, const char *version);
/* From the successful answer to a probe of NAME, or the 416 that an empty file gives. */
int wfs_remote_file_from_probe(wfs_remote_file *file, const wfs_http_response *response,
                               const char *name, wfs_error *error);
/* Makes REQUEST accept only this version of a file that has an ETag or a date. */
void wfs_remote_file_pin(const wfs_remote_file *file, wfs_http_request *request);
/* Seconds since 1970 for "2024-05-01T12:00:00Z", with any fraction and offset; 0 if it is not. */
int64_t wfs_parse_timestamp(const char *text);
bool wfs_is_header_value(const char *text);

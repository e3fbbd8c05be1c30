#include "source/stores/files.h"

#include <limits.h>
#include <string.h>
#include <time.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "source/http/libcurl.h"

void wfs_remote_files_clear(wfs_remote_files *files)
{
    for (size_t i = 0; i < files->count; i++)
        free(files->items[i].path);
    free(files->items);
    wfs_table_clear(&files->by_path);
    *files = (wfs_remote_files){0};
}

struct wfs_named_file *wfs_remote_files_find(const wfs_remote_files *files, const char *path,
                                             size_t length)
{
    uint32_t index = wfs_table_get(&files->by_path, path, length);
    return index == WFS_ABSENT ? NULL : &files->items[index];
}

static struct wfs_named_file *find_or_add(wfs_remote_files *files, const char *path, size_t length)
{
    struct wfs_named_file *found = wfs_remote_files_find(files, path, length);
    if (found)
        return found;
    WFS_AUTOFREE char *copy = strndup(path, length);
    if (!copy || !wfs_grow(&files->items, files->count, sizeof(*files->items)) ||
        !wfs_table_set(&files->by_path, copy, length, (uint32_t)files->count))
        return NULL;
    files->items[files->count] = (struct wfs_named_file){.path = WFS_STEAL(copy)};
    return &files->items[files->count++];
}

int wfs_remote_files_set(wfs_remote_files *files, const char *path, const wfs_remote_file *file,
                         wfs_error *error)
{
    const char *slash = file->type == WFS_REMOTE_ABSENT ? NULL : strchr(path, '/');
    for (; slash; slash = strchr(slash + 1, '/')) {
        struct wfs_named_file *above = find_or_add(files, path, (size_t)(slash - path));
        if (!above)
            return wfs_fail_memory(error);
        above->file = (wfs_remote_file){.type = WFS_REMOTE_DIRECTORY};
    }
    struct wfs_named_file *named = find_or_add(files, path, strlen(path));
    if (!named)
        return wfs_fail_memory(error);
    named->file = *file;
    named->is_forgotten = false;
    return 0;
}

int wfs_remote_files_add_listed(wfs_remote_files *files, const char *name, const char *path,
                                const wfs_remote_file *file, wfs_error *error)
{
    if (files->count >= WFS_MAX_LISTED)
        return wfs_fail(error, E2BIG, "%s: has more than the limit of %d files", name,
                        WFS_MAX_LISTED);
    if (strlen(path) >= PATH_MAX)
        return wfs_fail(error, ENAMETOOLONG, "%s: a path in it is too long", name);
    if (!*path || !wfs_is_plain_path(path))
        return 0;
    return wfs_remote_files_set(files, path, file, error);
}

bool wfs_is_plain_path(const char *path)
{
    if (!*path)
        return true;
    for (;; path++) {
        size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length)
            return false;
        path += length;
        if (!*path)
            return true;
    }
}

bool wfs_is_header_value(const char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || *text == 0x7f)
            return false;
    return true;
}

bool wfs_remote_file_set_version(wfs_remote_file *file, const char *version)
{
    if (!version || !*version || strlen(version) >= sizeof(file->version) ||
        !wfs_is_header_value(version))
        return false;
    memcpy(file->version, version, strlen(version) + 1);
    return true;
}

static int64_t date_in(const wfs_http_response *response, const char *header)
{
    const char *text = wfs_http_header(response, header);
    time_t date = text ? wfs_curl.getdate(text, NULL) : 0;
    return date > 0 ? date : 0;
}

static bool size_from_probe(const wfs_http_response *response, uint64_t *size)
{
    uint64_t first;
    uint64_t last;
    if (response->status == 206)
        return wfs_http_content_range(response, &first, &last, size);
    const char *length = wfs_http_header(response, "Content-Length");
    return wfs_http_number(&length, size);
}

int wfs_remote_file_from_probe(wfs_remote_file *file, const wfs_http_response *response,
                               const char *name, wfs_error *error)
{
    *file = (wfs_remote_file){.type = WFS_REMOTE_FILE};
    if (response->status == 416)
        return 0;
    file->modified = date_in(response, "Last-Modified");
    if (!size_from_probe(response, &file->size))
        return wfs_fail(error, ENOTSUP, "%s: the server does not tell its size", name);
    const char *etag = wfs_http_header(response, "ETag");
    if (etag && strncmp(etag, "W/", 2) != 0 && wfs_remote_file_set_version(file, etag))
        return 0;
    /* A date tells versions apart only once its second has passed. */
    file->version_kind = WFS_VERSION_DATE;
    if (file->modified && file->modified < date_in(response, "Date") &&
        wfs_remote_file_set_version(file, wfs_http_header(response, "Last-Modified")))
        return 0;
    return wfs_fail(error, ENOTSUP,
                    "%s: the server gives neither an ETag nor a past Last-Modified, so a change to "
                    "the file could not be noticed; download it, and load that",
                    name);
}

void wfs_remote_file_pin(const wfs_remote_file *file, wfs_http_request *request)
{
    if (file->version_kind == WFS_VERSION_DATE)
        request->last_modified = file->version;
    else
        request->etag = file->version;
}

int64_t wfs_parse_timestamp(const char *text)
{
    struct tm moment = {0};
    const char *rest = text ? strptime(text, "%Y-%m-%dT%H:%M:%S", &moment) : NULL;
    if (!rest)
        return 0;
    struct tm zone = {0};
    strptime(rest + strspn(rest, ".0123456789"), "%z", &zone);
    return timegm(&moment) - zone.tm_gmtoff;
}

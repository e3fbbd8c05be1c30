#include "source/stores/hub/tree.h"

#include <jansson.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "source/cache/directory.h"
#include "source/http/url.h"
#include "source/stores/secret.h"

/* Of all of a listing's pages. */
#define MAX_TREE_BYTES (128 * WFS_MIB)

WFS_DEFINE_AUTOPTR(json_t, json_decref)

/* The URL is also the key under which the cache keeps the answer. */
static char *api_url(const wfs_repository *repository, const char *what, const char *revision,
                     const char *query)
{
    WFS_AUTO(wfs_text) url = {0};
    wfs_text_printf(&url, "%s/api/%s/%s/%s/", repository->endpoint, repository->type,
                    repository->id, what);
    wfs_url_escape(&url, revision, "");
    wfs_text_puts(&url, query);
    return wfs_text_take(&url);
}

static int fail_garbled(const wfs_repository *repository, wfs_error *error)
{
    return wfs_fail(error, EPROTO, "%s: the answer is not the Hub's; check HF_ENDPOINT",
                    repository->name);
}

static bool set_commit(wfs_repository *repository, const char *commit)
{
    if (!wfs_is_hub_hash(commit))
        return false;
    memcpy(repository->commit, commit, strlen(commit) + 1);
    return true;
}

/* What we last saw comes before what the Hub's own cache says, since our blocks belong to it. */
static bool recall_commit(wfs_repository *repository, const char *url)
{
    WFS_AUTOFREE char *kept = wfs_cache_get_document(repository->settings.cache_limit, url);
    if (set_commit(repository, kept))
        return true;
    WFS_AUTOFREE char *path = wfs_format("%s/refs/%s", repository->directory, repository->revision);
    WFS_AUTO(wfs_text) text = {0};
    return path && wfs_read_small_file(path, &text, NULL) == 0 &&
           set_commit(repository, wfs_trim(text.data));
}

int wfs_hub_pin(wfs_repository *repository, wfs_error *error)
{
    if (set_commit(repository, repository->revision))
        return 0;
    WFS_AUTOFREE char *url = api_url(repository, "revision", repository->revision, "");
    if (!url)
        return wfs_fail_memory(error);
    if (repository->is_offline && recall_commit(repository, url))
        return 0;
    WFS_AUTO(wfs_http_response) response = {0};
    wfs_http_request request = {.name = repository->name, .url = url};
    WFS_TRY(wfs_repository_request(repository, request, &response, error));
    WFS_AUTOPTR(json_t)
    model = json_loadb(response.body.data, response.body.length,
                       JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    if (!set_commit(repository, json_string_value(json_object_get(model, "sha"))))
        return fail_garbled(repository, error);
    wfs_cache_put_document(repository->settings.cache_limit, url, repository->commit);
    return 0;
}

static int add_entry(const wfs_repository *repository, const json_t *entry, wfs_remote_files *files,
                     wfs_error *error)
{
    const char *type = json_string_value(json_object_get(entry, "type"));
    const char *path = json_string_value(json_object_get(entry, "path"));
    if (!type || !path)
        return fail_garbled(repository, error);
    wfs_remote_file file = {.type = WFS_REMOTE_DIRECTORY};
    if (strcmp(type, "directory") != 0) {
        const json_t *lfs = json_object_get(entry, "lfs");
        const json_t *content = json_is_object(lfs) ? lfs : entry;
        const json_t *size = json_object_get(content, "size");
        const char *hash = json_string_value(json_object_get(content, "oid"));
        if (!json_is_integer(size) || json_integer_value(size) < 0 || !hash)
            return fail_garbled(repository, error);
        file.type = WFS_REMOTE_FILE;
        file.size = (uint64_t)json_integer_value(size);
        file.version_kind = content == lfs ? WFS_VERSION_SHA256 : WFS_VERSION_GIT_BLOB;
        /* The Hub shows stars for the hashes in a gated repository. The commit pins those too. */
        if (!wfs_is_hub_hash(hash)) {
            hash = repository->commit;
            file.version_kind = WFS_VERSION_COMMIT;
        }
        wfs_remote_file_set_version(&file, hash);
    }
    return wfs_remote_files_add_listed(files, repository->name, path, &file, error);
}

/* TEXT holds arrays, one after the other. */
static int add_pages(const wfs_repository *repository, const char *text, size_t length,
                     wfs_remote_files *files, wfs_error *error)
{
    do {
        json_error_t where;
        WFS_AUTOPTR(json_t) page = json_loadb(text, length, JSON_DISABLE_EOF_CHECK, &where);
        if (!json_is_array(page))
            return fail_garbled(repository, error);
        for (size_t i = 0; i < json_array_size(page); i++)
            WFS_TRY(add_entry(repository, json_array_get(page, i), files, error));
        size_t used = (size_t)where.position;
        used += strspn(text + used, " \t\r\n");
        text += used;
        length -= used;
    } while (length);
    return 0;
}

/* From Link: <URL>; rel="next". The length is 0 if there is none. */
static size_t find_next_page(const wfs_http_response *response, const char **url)
{
    const char *link = wfs_http_header(response, "Link");
    while (link && (link = strchr(link, '<'))) {
        *url = link + 1;
        const char *end = strchrnul(*url, '>');
        link = strchrnul(end, '<');
        const char *relation = strstr(end, "next");
        if (relation && relation < link)
            return (size_t)(end - *url);
    }
    return 0;
}

/* Only the link's query is taken, so that an answer can lead nowhere but to this listing's next
 * page. A mirror's links name the Hub itself. */
static int next_page_url(const wfs_repository *repository, const wfs_http_response *response,
                         char **url, wfs_error *error)
{
    const char *link;
    size_t length = find_next_page(response, &link);
    free(WFS_STEAL(*url));
    if (!length)
        return 0;
    const char *query = memchr(link, '?', length);
    if (!query)
        return fail_garbled(repository, error);
    WFS_AUTOFREE char *copy = strndup(query, (size_t)(link + length - query));
    if (copy)
        *url = api_url(repository, "tree", repository->commit, copy);
    return *url ? 0 : wfs_fail_memory(error);
}

static int ask_for_pages(wfs_repository *repository, const char *first_url, wfs_text *pages,
                         wfs_remote_files *files, wfs_error *error)
{
    WFS_AUTOFREE char *url = strdup(first_url);
    if (!url)
        return wfs_fail_memory(error);
    for (unsigned count = 0; url; count++) {
        if (count == WFS_MAX_PAGES || pages->length > MAX_TREE_BYTES)
            return wfs_fail(error, E2BIG, "%s: its listing passes the limit of %d pages or %s",
                            repository->name, WFS_MAX_PAGES, WFS_SIZE(MAX_TREE_BYTES));
        WFS_AUTO(wfs_http_response) response = {0};
        wfs_http_request request = {.name = repository->name, .url = url};
        WFS_TRY(wfs_repository_request(repository, request, &response, error));
        WFS_TRY(add_pages(repository, response.body.data, response.body.length, files, error));
        wfs_text_add(pages, response.body.data, response.body.length);
        WFS_TRY(next_page_url(repository, &response, &url, error));
    }
    return pages->failed ? wfs_fail_memory(error) : 0;
}

static bool shows_every_hash(const wfs_remote_files *files)
{
    for (size_t i = 0; i < files->count; i++)
        if (files->items[i].file.version_kind == WFS_VERSION_COMMIT)
            return false;
    return true;
}

int wfs_hub_list(wfs_repository *repository, wfs_remote_files *files, wfs_error *error)
{
    uint64_t limit = repository->settings.cache_limit;
    WFS_AUTOFREE char *url = api_url(repository, "tree", repository->commit, "?recursive=true");
    if (!url)
        return wfs_fail_memory(error);
    WFS_AUTOFREE char *kept = wfs_cache_get_document(limit, url);
    if (kept)
        return add_pages(repository, kept, strlen(kept), files, error);
    WFS_AUTO(wfs_text) pages = {0};
    WFS_TRY(ask_for_pages(repository, url, &pages, files, error));
    if (shows_every_hash(files))
        wfs_cache_put_document(limit, url, pages.data);
    return 0;
}

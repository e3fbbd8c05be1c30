/* S3 as a tree: a key's slashes part its directories. Each read names the ETag that was listed. */
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "source/http/url.h"
#include "source/stores/s3/bucket.h"
#include "source/stores/s3/xml.h"

#define BUCKET_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-."

/* A page of a listing, as it is read. */
struct page {
    const char *name;
    const char *below;
    wfs_remote_files *files;
    bool is_listing;
    bool is_escaped;
    bool is_truncated;
    char *next_token;
    /* Of the object that is being read. */
    char *key;
    wfs_remote_file file;
    bool has_size;
};

static int fail_garbled(const struct page *page, wfs_error *error)
{
    return wfs_fail(error, EPROTO, "%s: the answer is no listing of S3; check the endpoint",
                    page->name);
}

static int add_key(const struct page *page, char *key, wfs_remote_file file, wfs_error *error)
{
    if (page->is_escaped) {
        for (char *plus = key; (plus = strchr(plus, '+'));)
            *plus = ' ';
        if (!wfs_url_unescape(key))
            return fail_garbled(page, error);
    }
    size_t length = strlen(page->below);
    if (strncmp(key, page->below, length) != 0 || (length && key[length] != '/'))
        return fail_garbled(page, error);
    /* Consoles store an empty "NAME/" for a folder. */
    if (wfs_has_suffix(key, "/")) {
        key[strlen(key) - 1] = '\0';
        file = (wfs_remote_file){.type = WFS_REMOTE_DIRECTORY};
    }
    /* Where a name is both an object and a prefix, it is the object, unless that is empty. */
    const struct wfs_named_file *known = wfs_remote_files_find(page->files, key, strlen(key));
    if (known && known->file.size >= file.size &&
        (known->file.size || file.type == WFS_REMOTE_FILE))
        return 0;
    return wfs_remote_files_add_listed(page->files, page->name, key, &file, error);
}

static int replace(char **string, const char *text, wfs_error *error)
{
    free(*string);
    *string = strdup(text);
    return *string ? 0 : wfs_fail_memory(error);
}

static int read_member(struct page *page, const char *element, const char *text, wfs_error *error)
{
    if (strcmp(element, "Key") == 0)
        return replace(&page->key, text, error);
    if (strcmp(element, "Size") == 0)
        page->has_size = wfs_http_number(&text, &page->file.size) && !*text;
    if (strcmp(element, "LastModified") == 0)
        page->file.modified = wfs_parse_timestamp(text);
    if (strcmp(element, "ETag") != 0 || !*text)
        return 0;
    /* Some stores list it without the quotes that their headers have. */
    WFS_AUTOFREE char *quoted = *text == '"' ? strdup(text) : wfs_format("\"%s\"", text);
    if (!quoted)
        return wfs_fail_memory(error);
    wfs_remote_file_set_version(&page->file, quoted);
    return 0;
}

static int end_object(struct page *page, wfs_error *error)
{
    WFS_AUTOFREE char *key = WFS_STEAL(page->key);
    wfs_remote_file file = page->file;
    if (!key || !page->has_size || (file.size && !file.version[0]))
        return fail_garbled(page, error);
    page->file = (wfs_remote_file){0};
    page->has_size = false;
    file.type = WFS_REMOTE_FILE;
    return add_key(page, key, file, error);
}

static int visit(void *context, const char *parent, const char *element, char *text,
                 wfs_error *error)
{
    struct page *page = context;
    if (strcmp(parent, "Contents") == 0)
        return read_member(page, element, text, error);
    if (strcmp(element, "Contents") == 0)
        return end_object(page, error);
    if (strcmp(parent, "CommonPrefixes") == 0 && strcmp(element, "Prefix") == 0)
        return add_key(page, text, (wfs_remote_file){.type = WFS_REMOTE_DIRECTORY}, error);
    if (strcmp(element, "NextContinuationToken") == 0)
        return replace(&page->next_token, text, error);
    if (strcmp(element, "IsTruncated") == 0)
        page->is_truncated = strcmp(text, "true") == 0;
    page->is_listing = strcmp(element, "ListBucketResult") == 0;
    return 0;
}

/* The parameters are in the order in which they are signed. */
static char *listing_query(const char *below, const char *token)
{
    WFS_AUTO(wfs_text) query = {0};
    wfs_text_puts(&query, "?");
    if (token) {
        wfs_text_puts(&query, "continuation-token=");
        wfs_url_escape(&query, token, "");
        wfs_text_puts(&query, "&");
    }
    wfs_text_puts(&query, "delimiter=%2F&encoding-type=url&list-type=2&prefix=");
    wfs_url_escape(&query, below, "");
    if (*below)
        wfs_text_puts(&query, "%2F");
    return wfs_text_take(&query);
}

/* Replaces *TOKEN by that of the next page, or by NULL after the last. */
static int list_page(wfs_bucket *bucket, struct page page, char **token, wfs_error *error)
{
    WFS_AUTOFREE char *query = listing_query(page.below, *token);
    if (!query)
        return wfs_fail_memory(error);
    WFS_AUTO(wfs_http_response) response = {0};
    wfs_http_request request = {.name = page.name};
    WFS_TRY(wfs_bucket_request(bucket, "", query, request, &response, error));
    /* This may follow the keys that it is about. */
    WFS_AUTOFREE char *encoding = NULL;
    WFS_TRY(wfs_xml_get(&response.body, page.name, "EncodingType", &encoding, error));
    page.is_escaped = encoding && strcmp(encoding, "url") == 0;
    int result = wfs_xml_read(&response.body, page.name, visit, &page, error);
    free(page.key);
    free(*token);
    *token = page.next_token;
    WFS_TRY(result);
    if (!page.is_listing || (page.is_truncated && (!*token || !**token)))
        return fail_garbled(&page, error);
    if (!page.is_truncated)
        free(WFS_STEAL(*token));
    return 0;
}

static int list(void *self, const char *below, const char *name, wfs_remote_files *files,
                wfs_error *error)
{
    WFS_AUTOFREE char *token = NULL;
    for (unsigned count = 0; count < WFS_MAX_PAGES; count++) {
        struct page page = {.name = name, .below = below, .files = files};
        WFS_TRY(list_page(self, page, &token, error));
        if (!token)
            return 0;
    }
    return wfs_fail(error, E2BIG, "%s: its listing passes the limit of %d pages", name,
                    WFS_MAX_PAGES);
}

/* The answer to a HEAD would have no body to tell the region or the cause of an error. */
static int look(void *self, const char *below, const char *name, wfs_remote_file *file,
                wfs_error *error)
{
    WFS_AUTO(wfs_http_response) response = {0};
    wfs_http_request request = {.name = name, .is_probe = true};
    WFS_TRY(wfs_bucket_request(self, below, "", request, &response, error));
    return wfs_remote_file_from_probe(file, &response, name, error);
}

static int fetch(void *self, wfs_remote_version *version, wfs_http_range *range, wfs_error *error)
{
    WFS_AUTO(wfs_http_response) response = {0};
    wfs_http_request request = {.name = version->name, .range = range};
    wfs_remote_file_pin(&version->file, &request);
    return wfs_bucket_request(self, version->below, "", request, &response, error);
}

static void identify(void *self, const char *below, wfs_text *identity)
{
    const wfs_bucket *bucket = self;
    wfs_text_printf(identity, "s3\n%s\n%s/%s", bucket->endpoint ? bucket->endpoint : "",
                    bucket->name, below);
}

static void free_bucket(void *self)
{
    wfs_bucket_clear(self);
    free(self);
}

static const wfs_protocol protocol = {
    .look = look, .list = list, .fetch = fetch, .identify = identify, .free = free_bucket};

/* As in AWS's own tools, the key is taken as it is written, with no escapes. */
int wfs_s3_open(const char *url, wfs_site *site, wfs_error *error)
{
    const char *name = url + strlen("s3://");
    const char *end = name + strspn(name, BUCKET_CHARACTERS);
    if (end == name || *name == '.' || (*end && *end != '/'))
        return wfs_fail(error, EINVAL,
                        "an s3:// URL is s3://BUCKET/KEY; credentials and the endpoint are set in "
                        "the environment or a profile");
    wfs_bucket *bucket = calloc(1, sizeof(*bucket));
    if (!bucket)
        return wfs_fail_memory(error);
    site->protocol = &protocol;
    site->self = bucket;
    const char *key = *end ? end + 1 : end;
    bucket->name = strndup(name, (size_t)(end - name));
    bucket->timeout = site->settings.timeout;
    site->root = wfs_format("s3://%.*s", (int)(end - name), name);
    site->below = strndup(key, strlen(key) - wfs_has_suffix(key, "/"));
    if (!bucket->name || !site->root || !site->below)
        return wfs_fail_memory(error);
    return wfs_bucket_init(bucket, error);
}

/* Any web server. The URL that the user gave is sent as it is, with its query. The files beside it
 * get its user and password, but not its query, which may be a signature for that one file. */
#include <string.h>

#include "base/cleanup.h"
#include "source/http/libcurl.h"
#include "source/http/request.h"
#include "source/http/url.h"
#include "source/stores/protocol.h"

struct web {
    const wfs_site *site;
    char *url;
};

static void add_url(void *self, const char *below, wfs_text *url)
{
    const struct web *web = self;
    if (strcmp(below, web->site->below) == 0) {
        wfs_text_puts(url, web->url);
        return;
    }
    wfs_text_printf(url, "%.*s/", (int)(wfs_url_path(web->url) - web->url), web->url);
    wfs_url_escape(url, below, "/");
}

static int perform(struct web *web, const char *below, wfs_http_request request,
                   wfs_http_response *response, wfs_error *error)
{
    WFS_AUTO(wfs_text) url = {0};
    add_url(web, below, &url);
    if (url.failed)
        return wfs_fail_memory(error);
    request.url = url.data;
    request.timeout = web->site->settings.timeout;
    WFS_TRY(wfs_http_perform(&request, response, error));
    if (wfs_http_succeeded(response) || response->status == 416)
        return 0;
    return wfs_http_fail_status(response, request.name, error);
}

static int look(void *self, const char *below, const char *name, wfs_remote_file *file,
                wfs_error *error)
{
    WFS_AUTO(wfs_http_response) response = {0};
    wfs_http_request request = {.name = name, .is_probe = true};
    WFS_TRY(perform(self, below, request, &response, error));
    return wfs_remote_file_from_probe(file, &response, name, error);
}

static int fetch(void *self, wfs_remote_version *version, wfs_http_range *range, wfs_error *error)
{
    WFS_AUTO(wfs_http_response) response = {0};
    wfs_http_request request = {.name = version->name, .range = range};
    wfs_remote_file_pin(&version->file, &request);
    return perform(self, version->below, request, &response, error);
}

static void free_web(void *self)
{
    struct web *web = self;
    free(web->url);
    free(web);
}

static const wfs_protocol protocol = {
    .look = look, .fetch = fetch, .identify = add_url, .free = free_web};

/* Escapes what a person may type but a request cannot hold, such as a space. */
static char *url_to_send(const char *url)
{
    const char *path = wfs_url_path(url);
    WFS_AUTO(wfs_text) sent = {0};
    wfs_text_add(&sent, url, (size_t)(path - url));
    wfs_url_escape(&sent, path, "%/?#[]@!$&'()*+,;=:");
    return wfs_text_take(&sent);
}

/* Nothing can be asked about a directory, but the one that holds the file must be one. */
static int add_parent(wfs_site *site, wfs_error *error)
{
    const char *slash = strrchr(site->below, '/');
    WFS_AUTOFREE char *parent = strndup(site->below, slash ? (size_t)(slash - site->below) : 0);
    if (!parent)
        return wfs_fail_memory(error);
    wfs_remote_file directory = {.type = WFS_REMOTE_DIRECTORY};
    return wfs_remote_files_set(&site->files, parent, &directory, error);
}

int wfs_web_open(const char *url, wfs_site *site, wfs_error *error)
{
    WFS_TRY(wfs_curl_load(error));
    struct web *web = calloc(1, sizeof(*web));
    if (!web)
        return wfs_fail_memory(error);
    site->protocol = &protocol;
    site->self = web;
    *web = (struct web){.site = site, .url = url_to_send(url)};
    site->root = wfs_url_public(url);
    if (!web->url || !site->root)
        return wfs_fail_memory(error);
    /* In a malformed URL there is no telling which part is a password, so none of it is shown. */
    wfs_url_origin origin;
    char *path = site->root + (wfs_url_path(site->root) - site->root);
    if (path[-1] == '/' || !wfs_url_origin_of(web->url, &origin))
        return wfs_fail(error, EINVAL,
                        "that is no valid URL: check its host and port, and write any / ? # or @ "
                        "in a password as %%XX");
    site->below = strdup(*path ? path + 1 : path);
    if (!site->below)
        return wfs_fail_memory(error);
    if (!wfs_url_unescape(site->below))
        return wfs_fail(error, EINVAL, "%s: is no valid URL", site->root);
    if (!*site->below || wfs_has_suffix(site->below, "/"))
        return wfs_fail_unlistable(error, site->root);
    *path = '\0';
    return add_parent(site, error);
}

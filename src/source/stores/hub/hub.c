/* The Hugging Face Hub. Every request names the commit, so no version can change under a reader.
 *
 * A large file lies at a signed address on another host. That is asked for once, without a Range,
 * to which the Hub would bind the signature, and again when it has expired. */
#include <string.h>

#include "base/cleanup.h"
#include "base/path.h"
#include "source/http/request.h"
#include "source/http/url.h"
#include "source/stores/hub/tree.h"

/* A fresh address that is refused has not expired. */
#define MAX_REFUSALS 3

static char *resolve_url(const wfs_repository *repository, const char *below)
{
    WFS_AUTO(wfs_text) url = {0};
    wfs_text_printf(&url, "%s/", repository->endpoint);
    wfs_repository_add_id(repository, &url);
    wfs_text_printf(&url, "/resolve/%s/", repository->commit);
    wfs_url_escape(&url, below, "/");
    return wfs_text_take(&url);
}

static int ask_for_address(wfs_repository *repository, wfs_remote_version *version,
                           wfs_error *error)
{
    WFS_AUTOFREE char *url = resolve_url(repository, version->below);
    if (!url)
        return wfs_fail_memory(error);
    WFS_AUTO(wfs_http_response) response = {0};
    /* Git's own files are served by the endpoint itself. */
    if (version->file.version_kind != WFS_VERSION_GIT_BLOB) {
        wfs_http_request request = {.name = version->name,
                                    .url = url,
                                    .is_head = true,
                                    .redirects = WFS_REDIRECT_WITHIN_ORIGIN};
        WFS_TRY(wfs_repository_request(repository, request, &response, error));
        const char *commit = wfs_http_header(&response, "X-Repo-Commit");
        if (commit && strcmp(commit, repository->commit) != 0)
            return wfs_fail(error, ESTALE, "%s: the server offers it from another commit",
                            version->name);
    }
    char **last = &url;
    if (response.location)
        last = &response.location;
    else if (response.url)
        last = &response.url;
    WFS_AUTOFREE char *expired = version->address;
    version->address = WFS_STEAL(*last);
    return 0;
}

/* Replaces *ADDRESS, which is NULL or has been refused. Of the threads that find an address
 * expired, only the first asks. */
static int renew_address(wfs_repository *repository, wfs_remote_version *version, char **address,
                         wfs_error *error)
{
    WFS_TRY(wfs_request_lock_take(&version->address_lock, version->name, error));
    int result = 0;
    if (!version->address || (*address && strcmp(*address, version->address) == 0))
        result = ask_for_address(repository, version, error);
    free(*address);
    *address = result == 0 ? strdup(version->address) : NULL;
    wfs_request_lock_release(&version->address_lock);
    WFS_TRY(result);
    return *address ? 0 : wfs_fail_memory(error);
}

static int fetch(void *self, wfs_remote_version *version, wfs_http_range *range, wfs_error *error)
{
    wfs_repository *repository = self;
    WFS_AUTOFREE char *address = NULL;
    WFS_AUTO(wfs_http_response) response = {0};
    for (unsigned refusals = 1;; refusals++) {
        WFS_TRY(renew_address(repository, version, &address, error));
        wfs_http_request request = {.name = version->name, .url = address, .range = range};
        int result = wfs_repository_request(repository, request, &response, error);
        /* Stores differ in what they answer to an expired signature. */
        bool is_refused = response.status == 400 || response.status == 401 ||
                          response.status == 403 || response.status == 410;
        if (result == 0 || !is_refused || refusals == MAX_REFUSALS)
            return result;
    }
}

/* A large file's SHA-256 names its content in every commit, so it is not fetched again for each. */
static void identify(void *self, const char *below, wfs_text *identity)
{
    const wfs_repository *repository = self;
    wfs_text_printf(identity, "%s/%s/%s/%s", repository->endpoint, repository->type, repository->id,
                    below);
}

static void free_repository(void *self)
{
    wfs_repository_clear(self);
    free(self);
}

static const wfs_protocol protocol = {
    .fetch = fetch, .identify = identify, .free = free_repository};

/* Offline, a commit that only huggingface_hub has seen is what its snapshot holds. */
static int use_snapshot(const wfs_repository *repository, wfs_site *site, wfs_error *error)
{
    site->local_root = wfs_format("%s/snapshots/%s", repository->directory, repository->commit);
    if (!site->local_root)
        return wfs_fail_memory(error);
    return access(site->local_root, F_OK) == 0 ? 0 : -ENETDOWN;
}

int wfs_hub_open(const char *url, wfs_site *site, wfs_error *error)
{
    wfs_repository *repository = calloc(1, sizeof(*repository));
    if (!repository)
        return wfs_fail_memory(error);
    site->protocol = &protocol;
    site->self = repository;
    repository->settings = site->settings;
    WFS_TRY(wfs_repository_init(repository, url, &site->below, error));
    WFS_TRY(wfs_hub_pin(repository, error));
    int result = wfs_hub_list(repository, &site->files, error);
    if (result == -ENETDOWN)
        return use_snapshot(repository, site, error);
    WFS_TRY(result);
    WFS_AUTO(wfs_text) root = {0};
    wfs_text_puts(&root, "hf://");
    wfs_repository_add_id(repository, &root);
    wfs_text_printf(&root, "@%s", repository->commit);
    site->root = wfs_text_take(&root);
    const char *name = wfs_path_name(repository->directory);
    int cache = (int)(name - repository->directory);
    site->folder =
        (wfs_folder){.path = strdup(repository->directory),
                     .locks = wfs_format("%.*s.locks/%s", cache, repository->directory, name),
                     .commit = repository->commit,
                     .revision = repository->revision};
    return site->root && site->folder.path && site->folder.locks ? 0 : wfs_fail_memory(error);
}

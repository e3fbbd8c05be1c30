#include "source/stores/hub/repository.h"

#include <string.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "base/slice.h"
#include "source/http/request.h"
#include "source/http/url.h"
#include "source/stores/hub/home.h"
#include "source/stores/secret.h"

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-."

static const char *const types[] = {"models", "datasets", "spaces", "kernels"};

void wfs_repository_clear(wfs_repository *repository)
{
    free(repository->id);
    free(repository->revision);
    free(repository->name);
    free(repository->endpoint);
    free(repository->token);
    free(repository->directory);
}

void wfs_repository_add_id(const wfs_repository *repository, wfs_text *text)
{
    if (repository->type != types[0])
        wfs_text_printf(text, "%s/", repository->type);
    wfs_text_puts(text, repository->id);
}

bool wfs_is_hub_hash(const char *text)
{
    size_t digits = text ? strspn(text, "0123456789abcdef") : 0;
    return (digits == 40 || digits == 64) && !text[digits];
}

static const char *skip_type(const char *text, const char **type)
{
    *type = types[0];
    for (size_t i = 0; i < WFS_COUNT(types); i++) {
        size_t length = strlen(types[i]);
        if (strncmp(text, types[i], length) == 0 && text[length] == '/') {
            *type = types[i];
            return text + length + 1;
        }
    }
    return text;
}

/* The end of ORG/NAME, or NULL. */
static const char *skip_id(const char *id)
{
    const char *slash = id + strspn(id, NAME_CHARACTERS);
    if (slash == id || *slash != '/' || id[0] == '.' || slash[1] == '.')
        return NULL;
    const char *end = slash + 1 + strspn(slash + 1, NAME_CHARACTERS);
    return end > slash + 1 && (!*end || *end == '@' || *end == '/') ? end : NULL;
}

/* A revision's slash is written %2F, except in these two. */
static const char *skip_revision(const char *revision)
{
    static const char *const prefixes[] = {"refs/pr/", "refs/convert/"};
    for (size_t i = 0; i < WFS_COUNT(prefixes); i++)
        if (wfs_slice_starts(wfs_slice_of(revision), prefixes[i]))
            return strchrnul(revision + strlen(prefixes[i]), '/');
    return strchrnul(revision, '/');
}

static int parse(wfs_repository *repository, const char *url, char **below, wfs_error *error)
{
    const char *id = skip_type(url + strlen("hf://"), &repository->type);
    if (wfs_slice_starts(wfs_slice_of(url + strlen("hf://")), "buckets/"))
        return wfs_fail(error, ENOTSUP, "%s: the Hub's buckets are not supported", url);
    const char *end = skip_id(id);
    if (!end)
        return wfs_fail(error, EINVAL, "hf://%.*s: expected hf://ORG/NAME[@REVISION][/PATH]",
                        (int)strspn(id, NAME_CHARACTERS "/"), id);
    repository->id = strndup(id, (size_t)(end - id));
    if (*end == '@') {
        const char *revision = end + 1;
        end = skip_revision(revision);
        repository->revision = strndup(revision, (size_t)(end - revision));
    } else {
        repository->revision = strdup("main");
    }
    repository->name = strndup(url, (size_t)(end - url));
    const char *path = *end ? end + 1 : end;
    *below = strndup(path, strlen(path) - wfs_has_suffix(path, "/"));
    if (!repository->id || !repository->revision || !repository->name || !*below)
        return wfs_fail_memory(error);
    if (!wfs_url_unescape(repository->revision) || !*repository->revision ||
        !wfs_is_plain_path(repository->revision))
        return wfs_fail(error, EINVAL, "%s: that is no revision", repository->name);
    return 0;
}

static int find_token(wfs_repository *repository, wfs_error *error)
{
    if (wfs_getenv_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return 0;
    const char *value = wfs_getenv("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    WFS_AUTOFREE char *path = value ? strdup("HF_TOKEN") : wfs_hub_token_path();
    if (!path)
        return wfs_fail_memory(error);
    int result = wfs_read_token(value, path, &repository->token, error);
    if (repository->token && !*repository->token)
        free(WFS_STEAL(repository->token));
    return result == -ENOENT || result == -ENOTDIR ? 0 : result;
}

int wfs_repository_init(wfs_repository *repository, const char *url, char **below, wfs_error *error)
{
    WFS_TRY(parse(repository, url, below, error));
    const char *endpoint = wfs_getenv("HF_ENDPOINT");
    if (!endpoint)
        endpoint = "https://huggingface.co";
    repository->endpoint = strndup(endpoint, strlen(endpoint) - wfs_has_suffix(endpoint, "/"));
    repository->is_offline =
        wfs_getenv_flag("HF_HUB_OFFLINE") || wfs_getenv_flag("TRANSFORMERS_OFFLINE");
    WFS_AUTOFREE char *cache = wfs_hub_cache_path();
    const char *id = repository->id;
    const char *slash = strchr(id, '/');
    if (cache)
        repository->directory = wfs_format("%s/%s--%.*s--%s", cache, repository->type,
                                           (int)(slash - id), id, slash + 1);
    if (!repository->endpoint || !repository->directory)
        return wfs_fail_memory(error);
    return repository->is_offline ? 0 : find_token(repository, error);
}

static int authorize(const wfs_http_request *request, const char *url, wfs_text *headers,
                     wfs_error *error)
{
    const wfs_repository *repository = request->context;
    if (repository->token && wfs_url_same_origin(url, repository->endpoint))
        wfs_text_printf(headers, "Authorization: Bearer %s\n", repository->token);
    return 0;
}

static int explain(const wfs_repository *repository, const wfs_http_response *response,
                   const char *name, wfs_error *error)
{
    const char *header = wfs_http_header(response, "X-Error-Code");
    wfs_slice code = wfs_slice_of(header ? header : "");
    const char *cure = repository->token ? "check that your token may read it"
                                         : "set HF_TOKEN or run `hf auth login`";
    if (wfs_slice_is(code, "GatedRepo"))
        return wfs_fail(
            error, EACCES,
            "%s: the repository is gated; ask for access on its page at the Hub, and %s", name,
            cure);
    if (wfs_slice_is(code, "RevisionNotFound"))
        return wfs_fail(error, ENOENT, "%s: the repository has no revision '%s'", name,
                        repository->revision);
    if (wfs_slice_is(code, "RepoNotFound") || (response->status == 401 && !repository->token))
        return wfs_fail(error, ENOENT,
                        "%s: there is no such repository, or it is private; check the name, or %s",
                        name, cure);
    if (response->status == 401)
        return wfs_fail(error, EACCES,
                        "%s: the Hub does not accept your token; set HF_TOKEN anew or run `hf auth "
                        "login`",
                        name);
    if (response->status == 403)
        return wfs_fail(error, EACCES, "%s: the Hub forbids access (HTTP 403); %s", name, cure);
    return wfs_http_fail_status(response, name, error);
}

int wfs_repository_request(wfs_repository *repository, wfs_http_request request,
                           wfs_http_response *response, wfs_error *error)
{
    if (repository->is_offline)
        return wfs_fail(error, ENETDOWN, "%s: is not in the cache, and HF_HUB_OFFLINE is set",
                        request.name);
    request.timeout = repository->settings.timeout;
    request.authorize = authorize;
    request.context = repository;
    WFS_TRY(wfs_http_perform(&request, response, error));
    if (wfs_http_succeeded(response) || response->location)
        return 0;
    return explain(repository, response, request.name, error);
}

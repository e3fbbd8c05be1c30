#include "source/stores/s3/bucket.h"

#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "source/http/request.h"
#include "source/http/url.h"
#include "source/stores/s3/signature.h"
#include "source/stores/s3/xml.h"

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"
/* Credentials are renewed this many seconds before they expire, or halfway if that is later. */
#define RENEWAL_MARGIN 300.0

static void free_credentials(wfs_credentials *credentials)
{
    wfs_credentials_clear(credentials);
    free(credentials);
}

WFS_DEFINE_AUTOPTR(wfs_credentials, free_credentials)

/* A region becomes part of a host's name, and a server can suggest one. */
static bool set_region(wfs_region *region, const char *text)
{
    if (!text || !*text || strlen(text) >= sizeof(region->text) ||
        text[strspn(text, HOST_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ_")])
        return false;
    memcpy(region->text, text, strlen(text) + 1);
    return true;
}

static int choose_style(wfs_bucket *bucket, wfs_error *error)
{
    const char *style = wfs_profile_get(&bucket->profile, NULL, "s3.addressing_style");
    if (!style || strcmp(style, "auto") == 0)
        bucket->is_in_host = !bucket->endpoint;
    else if (strcmp(style, "virtual") == 0)
        bucket->is_in_host = true;
    else if (strcmp(style, "path") != 0)
        return wfs_fail(error, EINVAL, "addressing_style = %s: expected auto, virtual or path",
                        style);
    /* A certificate's wildcard covers no name with a dot. */
    if (bucket->name[strspn(bucket->name, HOST_CHARACTERS)])
        bucket->is_in_host = false;
    return 0;
}

int wfs_bucket_init(wfs_bucket *bucket, wfs_error *error)
{
    WFS_TRY(wfs_profile_read(&bucket->profile, error));
    const char *region = wfs_getenv("AWS_REGION");
    if (!region)
        region = wfs_profile_get(&bucket->profile, "AWS_DEFAULT_REGION", "region");
    if (!set_region(&bucket->region, region ? region : "us-east-1"))
        return wfs_fail(error, EINVAL, "s3://%s: '%s' is no region", bucket->name, region);
    const char *endpoint = wfs_aws_endpoint(&bucket->profile, "s3");
    if (endpoint) {
        if ((strncasecmp(endpoint, "http://", 7) != 0 &&
             strncasecmp(endpoint, "https://", 8) != 0) ||
            strpbrk(endpoint, "@?#"))
            return wfs_fail(error, EINVAL,
                            "s3://%s: the endpoint must be a URL such as https://HOST:PORT",
                            bucket->name);
        bucket->endpoint = strndup(endpoint, strlen(endpoint) - wfs_has_suffix(endpoint, "/"));
        if (!bucket->endpoint)
            return wfs_fail_memory(error);
    }
    return choose_style(bucket, error);
}

void wfs_bucket_clear(wfs_bucket *bucket)
{
    free(bucket->name);
    free(bucket->endpoint);
    wfs_profile_clear(&bucket->profile);
    if (bucket->credentials)
        free_credentials(bucket->credentials);
}

static char *make_url(const wfs_bucket *bucket, const wfs_region *region, const char *key,
                      const char *query)
{
    char regional[128];
    snprintf(regional, sizeof(regional), "https://s3.%s.%s", region->text,
             wfs_aws_domain(region->text));
    const char *endpoint = bucket->endpoint ? bucket->endpoint : regional;
    const char *host = strstr(endpoint, "://") + 3;
    WFS_AUTO(wfs_text) url = {0};
    if (bucket->is_in_host)
        wfs_text_printf(&url, "%.*s%s.%s/", (int)(host - endpoint), endpoint, bucket->name, host);
    else
        wfs_text_printf(&url, "%s/%s%s", endpoint, bucket->name, *key ? "/" : "");
    wfs_url_escape(&url, key, "/");
    wfs_text_puts(&url, query);
    return wfs_text_take(&url);
}

/* One request, as it is signed. */
struct signing {
    wfs_bucket *bucket;
    wfs_region region;
    bool is_anonymous;
    double renew_at; /* of the credentials that signed it, which tells them from later ones */
};

static int renew_if_due(wfs_bucket *bucket, const char *name, wfs_error *error)
{
    if (bucket->credentials && wfs_now() < bucket->renew_at)
        return 0;
    WFS_AUTOPTR(wfs_credentials) found = calloc(1, sizeof(*found));
    if (!found)
        return wfs_fail_memory(error);
    wfs_credentials_query query = {.name = name,
                                   .profile = &bucket->profile,
                                   .region = bucket->region.text,
                                   .timeout = bucket->timeout};
    WFS_TRY(wfs_credentials_find(&query, found, error));
    double left = found->expires ? (double)(found->expires - time(NULL)) : 1e9;
    bucket->renew_at = wfs_now() + (left > 2 * RENEWAL_MARGIN ? left - RENEWAL_MARGIN : left / 2);
    WFS_AUTOPTR(wfs_credentials) expired = bucket->credentials;
    bucket->credentials = WFS_STEAL(found);
    return 0;
}

static int authorize(const wfs_http_request *request, const char *url, wfs_text *headers,
                     wfs_error *error)
{
    struct signing *signing = request->context;
    wfs_bucket *bucket = signing->bucket;
    WFS_TRY(wfs_request_lock_take(&bucket->lock, request->name, error));
    int result = renew_if_due(bucket, request->name, error);
    signing->renew_at = bucket->renew_at;
    signing->is_anonymous = result == 0 && !bucket->credentials->key_id;
    if (result == 0 && !signing->is_anonymous)
        wfs_sign(bucket->credentials, signing->region.text, url, headers);
    wfs_request_lock_release(&bucket->lock);
    return result;
}

typedef enum remedy {
    NO_REMEDY = 0,
    OTHER_REGION = 1,
    NEW_CREDENTIALS = 2,
} remedy;

/* Sets the signing's region if that is the remedy. */
static remedy find_remedy(struct signing *signing, const wfs_http_response *response)
{
    WFS_AUTOFREE char *in_body = wfs_xml_find(&response->body, "Region");
    const char *region = wfs_http_header(response, "x-amz-bucket-region");
    if (!region)
        region = in_body;
    if (region && strcmp(region, signing->region.text) != 0 && set_region(&signing->region, region))
        return OTHER_REGION;
    if (strcmp(wfs_xml_error_code(&response->body).text, "ExpiredToken") == 0)
        return NEW_CREDENTIALS;
    return NO_REMEDY;
}

static int apply(remedy chosen, const struct signing *signing, const char *name, wfs_error *error)
{
    wfs_bucket *bucket = signing->bucket;
    WFS_TRY(wfs_request_lock_take(&bucket->lock, name, error));
    if (chosen == OTHER_REGION)
        bucket->region = signing->region;
    else if (bucket->renew_at == signing->renew_at)
        bucket->renew_at = 0;
    wfs_request_lock_release(&bucket->lock);
    return 0;
}

static int explain(const struct signing *signing, const wfs_http_response *response,
                   const char *name, wfs_error *error)
{
    wfs_error_code code = wfs_xml_error_code(&response->body);
    long status = response->status;
    if (strcmp(code.text, "NoSuchBucket") == 0)
        return wfs_fail(error, ENOENT, "%s: there is no bucket '%s'", name, signing->bucket->name);
    if (status == 404)
        return wfs_fail(error, ENOENT, "%s: the bucket has no such key or prefix", name);
    if ((status == 401 || status == 403) && signing->is_anonymous)
        return wfs_fail(
            error, EACCES,
            "%s: access is denied, and no credentials were found; set AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
            name);
    if (status == 401 || status == 403 || strstr(code.text, "Token"))
        return wfs_fail(error, EACCES,
                        "%s: access is denied (%s); check the credentials, and that they allow "
                        "s3:GetObject and s3:ListBucket",
                        name, code.text);
    return wfs_fail(error, EIO, "%s: the store answered with HTTP %ld %s", name, status, code.text);
}

static bool is_answer(const wfs_http_response *response)
{
    return wfs_http_succeeded(response) || response->status == 416;
}

int wfs_bucket_request(wfs_bucket *bucket, const char *key, const char *query,
                       wfs_http_request request, wfs_http_response *response, wfs_error *error)
{
    WFS_TRY(wfs_request_lock_take(&bucket->lock, request.name, error));
    struct signing signing = {.bucket = bucket, .region = bucket->region};
    wfs_request_lock_release(&bucket->lock);
    request.timeout = bucket->timeout;
    request.ca_bundle = wfs_profile_get(&bucket->profile, "AWS_CA_BUNDLE", "ca_bundle");
    request.authorize = authorize;
    request.context = &signing;
    /* A redirect to another region has to be signed anew, so it is looked at first. */
    request.redirects = WFS_REDIRECT_WITHIN_ORIGIN;
    for (unsigned tried = 0;;) {
        WFS_AUTOFREE char *url = make_url(bucket, &signing.region, key, query);
        if (!url)
            return wfs_fail_memory(error);
        request.url = url;
        WFS_TRY(wfs_http_perform(&request, response, error));
        if (is_answer(response))
            return 0;
        remedy found = find_remedy(&signing, response);
        if (found == NO_REMEDY || (tried & found))
            break;
        tried |= found;
        WFS_TRY(apply(found, &signing, request.name, error));
    }
    if (response->location) {
        WFS_AUTOFREE char *elsewhere = WFS_STEAL(response->location);
        request.url = elsewhere;
        request.authorize = NULL;
        request.redirects = WFS_REDIRECT_ANYWHERE;
        WFS_TRY(wfs_http_perform(&request, response, error));
    }
    return is_answer(response) ? 0 : explain(&signing, response, request.name, error);
}

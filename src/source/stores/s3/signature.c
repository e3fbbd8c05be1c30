#include "source/stores/s3/signature.h"

#include <nettle/hmac.h>
#include <string.h>
#include <time.h>

#include "base/cleanup.h"
#include "source/cache/directory.h"
#include "source/http/url.h"

#define ALGORITHM "AWS4-HMAC-SHA256"

/* SUM may be KEY. */
static void hmac(const void *key, size_t key_length, const char *text,
                 uint8_t sum[SHA256_DIGEST_SIZE])
{
    struct hmac_sha256_ctx state;
    hmac_sha256_set_key(&state, key_length, key);
    hmac_sha256_update(&state, strlen(text), (const uint8_t *)text);
    hmac_sha256_digest(&state, SHA256_DIGEST_SIZE, sum);
}

void wfs_sign(const wfs_credentials *credentials, const char *region, const char *url,
              wfs_text *headers)
{
    char moment[32];
    char day[16];
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    strftime(moment, sizeof(moment), "%Y%m%dT%H%M%SZ", &now);
    strftime(day, sizeof(day), "%Y%m%d", &now);

    /* The signed lines are sent as they are, so that libcurl cannot spell the host otherwise. */
    const char *host = strstr(url, "://") + 3;
    const char *path = wfs_url_path(url);
    const char *query = strchrnul(path, '?');
    wfs_digest no_payload = wfs_digest_of("", 0);
    WFS_AUTO(wfs_text) lines = {0};
    wfs_text_printf(&lines, "host:%.*s\nx-amz-content-sha256:%s\nx-amz-date:%s\n",
                    (int)(path - host), host, no_payload.text, moment);
    const char *names = "host;x-amz-content-sha256;x-amz-date";
    if (credentials->session_token) {
        wfs_text_printf(&lines, "x-amz-security-token:%s\n", credentials->session_token);
        names = "host;x-amz-content-sha256;x-amz-date;x-amz-security-token";
    }
    headers->failed |= lines.failed;
    if (lines.failed)
        return;

    WFS_AUTOFREE char *canonical =
        wfs_format("GET\n%.*s\n%s\n%s\n%s\n%s", (int)(query - path), path, *query ? query + 1 : "",
                   lines.data, names, no_payload.text);
    WFS_AUTOFREE char *to_sign = NULL;
    if (canonical)
        to_sign = wfs_format(ALGORITHM "\n%s\n%s/%s/s3/aws4_request\n%s", moment, day, region,
                             wfs_digest_of(canonical, strlen(canonical)).text);
    WFS_AUTOFREE char *secret = wfs_format("AWS4%s", credentials->secret);
    headers->failed |= !to_sign || !secret;
    if (!to_sign || !secret)
        return;

    uint8_t key[SHA256_DIGEST_SIZE];
    hmac(secret, strlen(secret), day, key);
    hmac(key, sizeof(key), region, key);
    hmac(key, sizeof(key), "s3", key);
    hmac(key, sizeof(key), "aws4_request", key);
    hmac(key, sizeof(key), to_sign, key);
    wfs_text_printf(headers,
                    "%sAuthorization: " ALGORITHM " Credential=%s/%s/%s/s3/aws4_request, "
                    "SignedHeaders=%s, Signature=%s\n",
                    lines.data, credentials->key_id, day, region, names,
                    wfs_digest_from_bytes(key).text);
}

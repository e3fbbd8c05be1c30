#include "source/http/message.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

void wfs_http_response_clear(wfs_http_response *response)
{
    wfs_text_clear(&response->headers);
    wfs_text_clear(&response->body);
    free(response->url);
    free(response->location);
    *response = (wfs_http_response){0};
}

const char *wfs_http_header(const wfs_http_response *response, const char *name)
{
    for (size_t at = 0; at < response->headers.length;) {
        const char *found = response->headers.data + at;
        const char *value = found + strlen(found) + 1;
        if (strcasecmp(found, name) == 0)
            return value;
        at += strlen(found) + strlen(value) + 2;
    }
    return NULL;
}

bool wfs_http_succeeded(const wfs_http_response *response)
{
    return response->status == 200 || response->status == 206;
}

bool wfs_http_number(const char **text, uint64_t *number)
{
    if (!*text || !isdigit((unsigned char)**text))
        return false;
    char *end;
    *number = strtoull(*text, &end, 10);
    *text = end;
    return *number <= INT64_MAX;
}

bool wfs_http_content_range(const wfs_http_response *response, uint64_t *first, uint64_t *last,
                            uint64_t *size)
{
    const char *at = wfs_http_header(response, "Content-Range");
    if (!at || strncasecmp(at, "bytes ", 6) != 0)
        return false;
    at += 6;
    return wfs_http_number(&at, first) && *at++ == '-' && wfs_http_number(&at, last) &&
           *at++ == '/' && wfs_http_number(&at, size) && !*at && *first <= *last && *last < *size;
}

int wfs_http_fail_status(const wfs_http_response *response, const char *name, wfs_error *error)
{
    long status = response->status;
    if (status == 404 || status == 410)
        return wfs_fail(error, ENOENT, "%s: the server has no such file (HTTP %ld)", name, status);
    if (status == 401 || status == 403)
        return wfs_fail(error, EACCES,
                        "%s: the server forbids access (HTTP %ld); check the credentials, or "
                        "whether a signed URL has expired",
                        name, status);
    return wfs_fail(error, EIO, "%s: the server answered with HTTP %ld", name, status);
}

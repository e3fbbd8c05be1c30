#include "source/http/url.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "source/http/libcurl.h"

#define UNRESERVED "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~"

void wfs_url_escape(wfs_text *out, const char *text, const char *keep)
{
    for (; *text; text++) {
        if (strchr(UNRESERVED, *text) || strchr(keep, *text))
            wfs_text_add(out, text, 1);
        else
            wfs_text_printf(out, "%%%02X", (unsigned char)*text);
    }
}

bool wfs_url_unescape(char *text)
{
    char *out = text;
    for (; *text; text++, out++) {
        *out = *text;
        if (*text != '%' || !isxdigit((unsigned char)text[1]) || !isxdigit((unsigned char)text[2]))
            continue;
        char digits[] = {text[1], text[2], '\0'};
        *out = (char)strtoul(digits, NULL, 16);
        if (!*out)
            return false;
        text += 2;
    }
    *out = '\0';
    return true;
}

static const char *after_scheme(const char *url)
{
    const char *separator = strstr(url, "://");
    return separator ? separator + 3 : url;
}

const char *wfs_url_path(const char *url)
{
    const char *authority = after_scheme(url);
    return authority + strcspn(authority, "/?#");
}

char *wfs_url_public(const char *url)
{
    const char *authority = after_scheme(url);
    const char *at = memrchr(authority, '@', (size_t)(wfs_url_path(url) - authority));
    const char *host = at ? at + 1 : authority;
    return wfs_format("%.*s%.*s", (int)(authority - url), url, (int)strcspn(host, "?#"), host);
}

static bool get_part(CURLU *parsed, CURLUPart which, char *to, size_t size)
{
    char *part = NULL;
    bool fits = wfs_curl.url_get(parsed, which, &part, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                snprintf(to, size, "%s", part) < (int)size;
    wfs_curl.free(part);
    return fits;
}

bool wfs_url_origin_of(const char *url, wfs_url_origin *origin)
{
    origin->is_tls = strncasecmp(url, "https://", 8) == 0;
    if (!origin->is_tls && strncasecmp(url, "http://", 7) != 0)
        return false;
    CURLU *parsed = wfs_curl.url();
    bool is_valid = parsed && wfs_curl.url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
                    get_part(parsed, CURLUPART_HOST, origin->host, sizeof(origin->host)) &&
                    get_part(parsed, CURLUPART_PORT, origin->port, sizeof(origin->port));
    wfs_curl.url_cleanup(parsed);
    return is_valid;
}

bool wfs_url_same_origin(const char *a, const char *b)
{
    wfs_url_origin first;
    wfs_url_origin second;
    return wfs_url_origin_of(a, &first) && wfs_url_origin_of(b, &second) &&
           first.is_tls == second.is_tls && strcasecmp(first.host, second.host) == 0 &&
           strcmp(first.port, second.port) == 0;
}

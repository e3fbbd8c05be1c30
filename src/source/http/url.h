/* URLs as text. Each string that is returned belongs to the caller, and is NULL without memory. */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* Appends TEXT with all but letters, digits, "-._~" and the characters of KEEP as %XX. */
void wfs_url_escape(wfs_text *out, const char *text, const char *keep);
/* Decodes each %XX in place. False if one stands for a NUL. */
bool wfs_url_unescape(char *text);

/* Where the path starts, after the scheme, the user, the host and the port. */
const char *wfs_url_path(const char *url);
/* URL without a user, a password, a query or a fragment: what may be shown. */
char *wfs_url_public(const char *url);

/* Whom a request for a URL reaches, as libcurl itself parses it. */
typedef struct wfs_url_origin {
    bool is_tls;
    char host[256];
    char port[8];
} wfs_url_origin;

/* False if URL is no valid http:// or https:// URL. libcurl is loaded. */
bool wfs_url_origin_of(const char *url, wfs_url_origin *origin);
bool wfs_url_same_origin(const char *a, const char *b);

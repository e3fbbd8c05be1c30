/* An HTTP request and its response, as data. A request borrows all that it points to. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#define WFS_HTTP_MAX_HEADER_BYTES (64 << 10)
#define WFS_HTTP_MAX_BODY_BYTES (16 << 20)

/* Bytes of one version of an object, which go straight to their destination. */
typedef struct wfs_http_range {
    uint64_t offset;
    uint64_t length;
    uint64_t object_size;
    char *to;
    /* How many have arrived. A request asks only for the rest, so another can take it up. */
    uint64_t filled;
    void (*on_progress)(struct wfs_http_range *range); /* may be NULL */
} wfs_http_range;

typedef struct wfs_http_request {
    const char *name; /* what messages call it; a URL may hold secrets, so none is ever shown */
    const char *url;
    double timeout; /* seconds for which it may gain nothing */
    bool is_head;
    bool is_probe;    /* a GET of the first byte, for its headers: a signed URL allows no HEAD */
    const char *form; /* makes it a POST */
    wfs_http_range *range; /* or NULL, and the body is in the response */
    /* What an answer with a range must bear, if not NULL. */
    const char *etag;
    const char *last_modified;

    /* Appends lines of "Name: value\n" for URL. It is called for each try, and only while no
     * redirect has left the scheme, host and port of the request's URL. May be NULL. */
    int (*authorize)(const struct wfs_http_request *request, const char *url, wfs_text *headers,
                     wfs_error *error);
    void *context;

    enum {
        WFS_REDIRECT_ANYWHERE,
        WFS_REDIRECT_WITHIN_ORIGIN, /* one that leaves it is the response */
        WFS_REDIRECT_NEVER,
    } redirects;
    const char *ca_bundle; /* NULL for that of the environment or the system */
    bool avoids_proxy;
} wfs_http_request;

/* Zero is empty. */
typedef struct wfs_http_response {
    long status;
    wfs_text headers; /* "Name", NUL, "value", NUL, and so on */
    wfs_text body;
    char *url;      /* that gave it, after any redirects; may be NULL for a range */
    char *location; /* of a redirect, as an absolute URL */
} wfs_http_response;

void wfs_http_response_clear(wfs_http_response *response);
/* Borrowed; NULL if there is none. */
const char *wfs_http_header(const wfs_http_response *response, const char *name);
bool wfs_http_succeeded(const wfs_http_response *response);
/* Parses the decimal number at *TEXT, which is at most INT64_MAX, and moves past it. */
bool wfs_http_number(const char **text, uint64_t *number);
/* Parses "bytes FIRST-LAST/SIZE". */
bool wfs_http_content_range(const wfs_http_response *response, uint64_t *first, uint64_t *last,
                            uint64_t *size);
/* The error for a status that the caller has nothing more to say about. */
int wfs_http_fail_status(const wfs_http_response *response, const char *name, wfs_error *error);

#define wfs_fail_replaced(error, name)                                                             \
    wfs_fail((error), ESTALE, "%s: was replaced while it was being read; load it again", (name))

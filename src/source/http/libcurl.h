/* libcurl, loaded on first use: with its TLS stack it takes longer to load than a small checkpoint.
 *
 * A multi handle keeps its connections open, so idle ones are pooled. A forked child abandons those
 * of its parent, since closing a TLS connection would write to the socket that they share. */
#pragma once

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>

#include "base/error.h"

// clang-format off
#define WFS_CURL_FUNCTIONS(X)                                                                      \
    X(global_init) X(free) X(getdate) X(slist_append) X(slist_free_all)                            \
    X(easy_init) X(easy_cleanup) X(easy_setopt) X(easy_getinfo) X(easy_strerror)                   \
    X(multi_init) X(multi_cleanup) X(multi_setopt) X(multi_add_handle) X(multi_remove_handle)      \
    X(multi_perform) X(multi_poll) X(multi_info_read)                                              \
    X(url) X(url_cleanup) X(url_set) X(url_get)
// clang-format on

/* Usable once wfs_curl_load has succeeded. */
extern struct wfs_curl {
#define WFS_CURL_MEMBER(name) __typeof__(curl_##name) *name;
    WFS_CURL_FUNCTIONS(WFS_CURL_MEMBER)
} wfs_curl;

int wfs_curl_load(wfs_error *error);

/* A multi handle for the caller alone, until it is given back empty. NULL when memory runs out. */
CURLM *wfs_curl_take_multi(void);
void wfs_curl_give_back_multi(CURLM *multi);

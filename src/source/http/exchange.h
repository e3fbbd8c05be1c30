/* One try at a request: one question on one connection, and the checks of its answer.
 *
 * No byte reaches a range's destination before the status, the Content-Range and the version have
 * been checked. Several exchanges may fill one range, from one thread: each adds what the range
 * still lacks when its bytes arrive. */
#pragma once

#include "source/http/libcurl.h"
#include "source/http/message.h"

/* Zero is an exchange that is not running. */
typedef struct wfs_exchange {
    const wfs_http_request *request;
    CURLM *multi;
    CURL *easy;
    struct curl_slist *sent_headers;
    char *url;
    unsigned redirect_count;
    bool has_left_origin;

    double started;
    double answered;   /* 0 until the headers have arrived */
    double heard;      /* when anything last arrived */
    uint64_t position; /* in the object, of the next byte of the body */
    uint64_t received;
    bool has_enough; /* it was broken off because the rest is not wanted */
    size_t header_bytes;
    wfs_http_response response;
    wfs_error refusal; /* why the answer was broken off, if its code is not 0 */
} wfs_exchange;

/* Starts EXCHANGE, in which the request, the multi handle and the facts of redirects are set.
 * It must be cleared even on failure. */
int wfs_exchange_start(wfs_exchange *exchange, const char *url, bool wants_new_connection,
                       wfs_error *error);
/* Where the answer redirects to, which the caller frees. NULL if nowhere. */
char *wfs_exchange_location(const wfs_exchange *exchange);
/* Closes the connection, unless the answer has been read to its end. */
void wfs_exchange_clear(wfs_exchange *exchange);

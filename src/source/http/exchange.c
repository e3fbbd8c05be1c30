#include "source/http/exchange.h"

#include <assert.h>
#include <ctype.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/size.h"
#include "source/http/environment.h"
#include "source/http/url.h"

/* Fewer system calls than with libcurl's 16 KiB, and still within the processor's cache. */
#define RECEIVE_BUFFER_BYTES (256L << 10)
/* An object up to this size is read from its start when the server ignores Range. */
#define MAX_SIZE_WITHOUT_RANGES (16 * WFS_MIB)

static bool differs(const wfs_http_response *response, const char *header, const char *expected)
{
    const char *found = wfs_http_header(response, header);
    return expected && (!found || strcmp(found, expected) != 0);
}

static int check_whole_object(wfs_exchange *exchange, wfs_error *error)
{
    const wfs_http_request *request = exchange->request;
    const char *length = wfs_http_header(&exchange->response, "Content-Length");
    uint64_t size;
    bool has_size = wfs_http_number(&length, &size);
    if (has_size && size != request->range->object_size)
        return wfs_fail_replaced(error, request->name);
    if (!has_size || size > MAX_SIZE_WITHOUT_RANGES)
        return wfs_fail(error, ENOTSUP,
                        "%s: the server ignores Range requests; download the file, and load that",
                        request->name);
    exchange->position = 0;
    return 0;
}

static int check_range(wfs_exchange *exchange, wfs_error *error)
{
    const wfs_http_request *request = exchange->request;
    const wfs_http_response *response = &exchange->response;
    if (differs(response, "ETag", request->etag) ||
        differs(response, "Last-Modified", request->last_modified))
        return wfs_fail_replaced(error, request->name);
    if (response->status == 200)
        return check_whole_object(exchange, error);

    uint64_t first;
    uint64_t last;
    uint64_t size;
    if (!wfs_http_content_range(response, &first, &last, &size) || first != exchange->position)
        return wfs_fail(error, EPROTO, "%s: the server sent other bytes than those asked for",
                        request->name);
    if (size != request->range->object_size)
        return wfs_fail_replaced(error, request->name);
    const char *length = wfs_http_header(response, "Content-Length");
    uint64_t count;
    if (wfs_http_number(&length, &count) && count != last - first + 1)
        return wfs_fail(error, EPROTO, "%s: the server's Content-Length and Content-Range disagree",
                        request->name);
    return 0;
}

static int end_headers(wfs_exchange *exchange, wfs_error *error)
{
    wfs_http_response *response = &exchange->response;
    wfs_curl.easy_getinfo(exchange->easy, CURLINFO_RESPONSE_CODE, &response->status);
    if (response->status < 200) {
        wfs_text_reset(&response->headers);
        return 0;
    }
    exchange->answered = wfs_now();
    if (!exchange->request->range || !wfs_http_succeeded(response))
        return 0;
    /* An object that is stored compressed has ranges of other bytes than a download gives. */
    const char *encoding = wfs_http_header(response, "Content-Encoding");
    if (encoding && *encoding && strcasecmp(encoding, "identity") != 0 &&
        strcasecmp(encoding, "aws-chunked") != 0)
        return wfs_fail(error, ENOTSUP,
                        "%s: is sent with Content-Encoding %.40s; store it as it is",
                        exchange->request->name, encoding);
    return check_range(exchange, error);
}

static int add_header(wfs_exchange *exchange, const char *line, size_t length, wfs_error *error)
{
    exchange->header_bytes += length;
    if (exchange->header_bytes > WFS_HTTP_MAX_HEADER_BYTES)
        return wfs_fail(error, EMSGSIZE, "%s: the server's headers are longer than the limit of %s",
                        exchange->request->name, WFS_SIZE(WFS_HTTP_MAX_HEADER_BYTES));
    if (exchange->answered)
        return 0; /* a trailer */
    length = strnlen(line, length);
    while (length && isspace((unsigned char)line[length - 1]))
        length--;
    if (!length)
        return end_headers(exchange, error);
    const char *colon = memchr(line, ':', length);
    if (!colon)
        return 0;
    const char *value = colon + 1;
    while (value < line + length && isblank((unsigned char)*value))
        value++;
    wfs_text *headers = &exchange->response.headers;
    wfs_text_printf(headers, "%.*s%c%.*s%c", (int)(colon - line), line, 0,
                    (int)(line + length - value), value, 0);
    return headers->failed ? wfs_fail_memory(error) : 0;
}

static size_t on_header(char *line, size_t one, size_t length, void *context)
{
    wfs_exchange *exchange = context;
    exchange->heard = wfs_now();
    return add_header(exchange, line, length, &exchange->refusal) < 0 ? 0 : length;
}

static void fill_range(wfs_exchange *exchange, const char *bytes, size_t length)
{
    wfs_http_range *range = exchange->request->range;
    uint64_t start = exchange->position;
    uint64_t next = range->offset + range->filled;
    exchange->position += length;
    uint64_t end = wfs_min(exchange->position, range->offset + range->length);
    assert(start <= next || next >= end);
    if (next >= end)
        return;
    memcpy(range->to + range->filled, bytes + (next - start), end - next);
    range->filled += end - next;
    if (range->on_progress)
        range->on_progress(range);
}

static int add_to_body(wfs_exchange *exchange, const char *bytes, size_t length, wfs_error *error)
{
    wfs_text *body = &exchange->response.body;
    if (body->length + length > WFS_HTTP_MAX_BODY_BYTES)
        return wfs_fail(error, EMSGSIZE, "%s: the server's answer is longer than the limit of %s",
                        exchange->request->name, WFS_SIZE(WFS_HTTP_MAX_BODY_BYTES));
    wfs_text_add(body, bytes, length);
    return body->failed ? wfs_fail_memory(error) : 0;
}

static size_t on_body(char *bytes, size_t one, size_t length, void *context)
{
    wfs_exchange *exchange = context;
    exchange->heard = wfs_now();
    exchange->received += length;
    exchange->has_enough = exchange->request->is_probe && exchange->response.status == 200;
    if (exchange->has_enough)
        return 0;
    if (!exchange->request->range || !wfs_http_succeeded(&exchange->response))
        return add_to_body(exchange, bytes, length, &exchange->refusal) < 0 ? 0 : length;
    fill_range(exchange, bytes, length);
    return length;
}

static int make_headers(wfs_exchange *exchange, wfs_error *error)
{
    const wfs_http_request *request = exchange->request;
    const wfs_http_range *range = request->range;
    WFS_AUTO(wfs_text) lines = {0};
    wfs_text_puts(&lines, "Accept-Encoding: identity\nUser-Agent: weightfs/" WFS_VERSION "\n");
    if (range) {
        exchange->position = range->offset + range->filled;
        wfs_text_printf(&lines, "Range: bytes=%" PRIu64 "-%" PRIu64 "\n", exchange->position,
                        range->offset + range->length - 1);
    }
    if (request->is_probe)
        wfs_text_puts(&lines, "Range: bytes=0-0\n");
    if (request->etag)
        wfs_text_printf(&lines, "If-Match: %s\n", request->etag);
    if (request->authorize && !exchange->has_left_origin)
        WFS_TRY(request->authorize(request, exchange->url, &lines, error));
    if (lines.failed)
        return wfs_fail_memory(error);
    char *rest;
    for (char *line = strtok_r(lines.data, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        struct curl_slist *longer = wfs_curl.slist_append(exchange->sent_headers, line);
        if (!longer)
            return wfs_fail_memory(error);
        exchange->sent_headers = longer;
    }
    return 0;
}

/* Older releases of libcurl leave their sockets to the programs that the process starts. */
static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address)
{
    return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

#define SET(option, value) (wfs_curl.easy_setopt(easy, CURLOPT_##option, (value)) == CURLE_OK)

/* NULL if libcurl knows where it is. The wheel's was built for no system in particular. */
static const char *system_bundle(void)
{
#ifdef WFS_BUNDLED_CURL
    static const char *const places[] = {
        "/etc/ssl/certs/ca-certificates.crt", /* Debian, Ubuntu, Arch */
        "/etc/pki/tls/certs/ca-bundle.crt",   /* Red Hat, Amazon Linux */
        "/etc/ssl/ca-bundle.pem",             /* SUSE */
        "/etc/ssl/cert.pem",
    };
    for (size_t i = 0; i < sizeof(places) / sizeof(*places); i++)
        if (access(places[i], R_OK) == 0)
            return places[i];
    return places[0]; /* for the message */
#else
    return NULL;
#endif
}

/* libcurl reads the proxy variables itself, but none of these. */
static bool set_trust(CURL *easy, const char *bundle)
{
    const char *directory = wfs_getenv("SSL_CERT_DIR");
    if (!bundle)
        bundle = wfs_getenv("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE");
    if (!bundle)
        bundle = system_bundle();
    if (bundle)
        return SET(CAINFO, bundle) && SET(CAPATH, directory) && SET(PROXY_CAINFO, bundle);
    return !directory || SET(CAPATH, directory);
}

static bool set_options(wfs_exchange *exchange, bool wants_new_connection)
{
    const wfs_http_request *request = exchange->request;
    CURL *easy = exchange->easy;
    if (request->form && !SET(POSTFIELDS, request->form))
        return false;
    if (request->is_head && !SET(NOBODY, 1L))
        return false;
    if (request->avoids_proxy && !SET(PROXY, ""))
        return false;
    /* HTTP/2 would put parallel ranges on one connection, whose speed a store limits. */
    return SET(URL, exchange->url) && SET(HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
           SET(HTTPHEADER, exchange->sent_headers) && SET(PATH_AS_IS, 1L) && SET(NOSIGNAL, 1L) &&
           SET(SUPPRESS_CONNECT_HEADERS, 1L) && SET(BUFFERSIZE, RECEIVE_BUFFER_BYTES) &&
           SET(FRESH_CONNECT, (long)wants_new_connection) && SET(PRIVATE, exchange) &&
           SET(HEADERFUNCTION, on_header) && SET(HEADERDATA, exchange) &&
           SET(WRITEFUNCTION, on_body) && SET(WRITEDATA, exchange) &&
           SET(OPENSOCKETFUNCTION, open_socket) && set_trust(easy, request->ca_bundle);
}

int wfs_exchange_start(wfs_exchange *exchange, const char *url, bool wants_new_connection,
                       wfs_error *error)
{
    exchange->url = strdup(url);
    exchange->easy = wfs_curl.easy_init();
    if (!exchange->url || !exchange->easy)
        return wfs_fail_memory(error);
    WFS_TRY(make_headers(exchange, error));
    if (!set_options(exchange, wants_new_connection) ||
        wfs_curl.multi_add_handle(exchange->multi, exchange->easy) != CURLM_OK)
        return wfs_fail(error, ENOMEM, "%s: libcurl cannot set up a request",
                        exchange->request->name);
    exchange->started = exchange->heard = wfs_now();
    return 0;
}

/* An absolute address is taken as it is, since libcurl may respell what has been signed. */
char *wfs_exchange_location(const wfs_exchange *exchange)
{
    const char *location = wfs_http_header(&exchange->response, "Location");
    wfs_url_origin origin;
    if (location && !wfs_url_origin_of(location, &origin))
        wfs_curl.easy_getinfo(exchange->easy, CURLINFO_REDIRECT_URL, &location);
    return location ? strdup(location) : NULL;
}

void wfs_exchange_clear(wfs_exchange *exchange)
{
    if (exchange->easy) {
        wfs_curl.multi_remove_handle(exchange->multi, exchange->easy);
        wfs_curl.easy_cleanup(exchange->easy);
    }
    if (exchange->sent_headers)
        wfs_curl.slist_free_all(exchange->sent_headers);
    free(exchange->url);
    wfs_http_response_clear(&exchange->response);
    *exchange = (wfs_exchange){0};
}

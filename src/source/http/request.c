#include "source/http/request.h"

#include <signal.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/size.h"
#include "source/http/environment.h"
#include "source/http/exchange.h"
#include "source/http/url.h"
#include "source/interrupt.h"

#define MAX_REDIRECTS 10
/* A rival may stall too. */
#define MAX_EXCHANGES 3
#define FIRST_PAUSE 0.05
#define LONGEST_PAUSE 8.0
/* A host that cannot be reached at all is more often mistyped than restarting. */
#define TRIES_TO_CONNECT 4
/* A connection that has been silent for so long is given up, and frees its place. */
#define DEAD_SILENCE 30.0
/* An exchange is slow once it has taken this many times what is usual. */
#define SLOW_FACTOR 4
/* Below this, silence is as likely the scheduler's or a lost packet's doing. */
#define LEAST_PATIENCE 0.3
/* Shorter bodies tell nothing about a connection's rate. */
#define LEAST_SAMPLE_BYTES WFS_MIB

/* Moving averages over the process's exchanges. An update that is lost in a race does no harm. */
static _Atomic double usual_latency = 0.25;
static _Atomic double usual_seconds_per_byte;

struct call {
    const wfs_http_request *request;
    wfs_http_response *response;
    CURLM *multi;
    wfs_exchange exchanges[MAX_EXCHANGES];
    bool hedges; /* a slow exchange gets a rival */
    bool is_done;
    unsigned failures; /* since the last gain */
    unsigned rivals;
    uint64_t filled; /* of the range, at the last gain */
    double deadline;
    double next_try; /* no exchange starts before */
    char last_failure[128];
};

static void average_in(_Atomic double *average, double sample)
{
    double before = *average;
    *average = before ? before + (sample - before) / 8 : sample;
}

static void learn_from(const wfs_exchange *exchange)
{
    average_in(&usual_latency, exchange->answered - exchange->started);
    if (exchange->received >= LEAST_SAMPLE_BYTES)
        average_in(&usual_seconds_per_byte,
                   (exchange->heard - exchange->answered) / (double)exchange->received);
}

/* Patience doubles with each rival, so that a server that is slow for all is not asked ever more.
 */
static bool is_slow(const struct call *call, const wfs_exchange *exchange, double now)
{
    double patience = SLOW_FACTOR * usual_latency;
    if (patience < LEAST_PATIENCE)
        patience = LEAST_PATIENCE;
    patience *= (double)(1u << wfs_min(call->rivals, 10));
    if (now - exchange->heard > patience)
        return true;
    double usual = usual_seconds_per_byte * (double)exchange->received;
    return usual > 0 && now - exchange->answered > patience + SLOW_FACTOR * usual;
}

static int start_if_due(struct call *call, double now, wfs_error *error)
{
    wfs_exchange *unused = NULL;
    bool is_rival = false;
    for (wfs_exchange *at = call->exchanges; at < call->exchanges + MAX_EXCHANGES; at++) {
        if (!at->easy)
            unused = at;
        else if (call->hedges && is_slow(call, at, now))
            is_rival = true;
        else
            return 0;
    }
    if (!unused || now < call->next_try)
        return 0;
    call->rivals += is_rival;
    *unused = (wfs_exchange){.request = call->request, .multi = call->multi};
    return wfs_exchange_start(unused, call->request->url, is_rival || call->failures, error);
}

/* Retry-After is seconds or a date. The Hub says RateLimit: "api";r=0;t=SECONDS. */
static double requested_pause(const wfs_http_response *response)
{
    const char *after = wfs_http_header(response, "Retry-After");
    const char *limit = wfs_http_header(response, "RateLimit");
    uint64_t seconds;
    if (after) {
        const char *end = after;
        if (wfs_http_number(&end, &seconds) && !*end)
            return (double)seconds;
        return (double)(wfs_curl.getdate(after, NULL) - time(NULL));
    }
    const char *reset = limit && response->status == 429 ? strstr(limit, "t=") : NULL;
    if (!reset)
        return 0;
    reset += 2;
    return wfs_http_number(&reset, &seconds) ? (double)seconds : 0;
}

static int retry_later(struct call *call, wfs_exchange *exchange, const char *cause,
                       wfs_error *error)
{
    double now = wfs_now();
    double requested = requested_pause(&exchange->response);
    snprintf(call->last_failure, sizeof(call->last_failure), "%s", cause);
    wfs_exchange_clear(exchange);
    if (now + requested > call->deadline && requested > 0)
        return wfs_fail(
            error, ETIMEDOUT,
            "%s: %s, and the server asks for a wait of %.0f s; try again then, or raise "
            "WEIGHTFS_NETWORK_TIMEOUT",
            call->request->name, cause, requested);
    double pause = FIRST_PAUSE * (double)(1u << wfs_min(call->failures++, 10));
    if (pause > LONGEST_PAUSE)
        pause = LONGEST_PAUSE;
    double jitter = (double)(wfs_hash(0, &now, sizeof(now)) % 1024) / 1024;
    double next_try = now + pause * (0.5 + jitter / 2) + (requested > 0 ? requested : 0);
    if (next_try > call->next_try)
        call->next_try = next_try;
    return 0;
}

/* libcurl's longer messages may quote a URL or a proxy's password, so only its fixed ones show. */
static int on_transport_failure(struct call *call, wfs_exchange *exchange, CURLcode code,
                                wfs_error *error)
{
    const char *name = call->request->name;
    const char *cause = wfs_curl.easy_strerror(code);
    wfs_url_origin origin = {0};
    wfs_url_origin_of(exchange->url, &origin);
    switch (code) {
    case CURLE_OUT_OF_MEMORY:
        return wfs_fail_memory(error);
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return wfs_fail(error, EPROTO,
                        "%s: cannot verify the certificate of %s (%s); SSL_CERT_FILE, or for S3 "
                        "AWS_CA_BUNDLE, names the authorities to trust",
                        name, origin.host, cause);
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_WEIRD_SERVER_REPLY:
        return wfs_fail(error, EPROTO, "%s: %s", name, cause);
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
        if (!call->request->range && call->failures + 1 >= TRIES_TO_CONNECT)
            return wfs_fail(error, EHOSTUNREACH, "%s: cannot reach %s:%s: %s", name, origin.host,
                            origin.port, cause);
        return retry_later(call, exchange, cause, error);
    default:
        return retry_later(call, exchange, cause, error);
    }
}

static int answer_with(struct call *call, wfs_exchange *exchange)
{
    *call->response = exchange->response;
    call->response->url = WFS_STEAL(exchange->url);
    exchange->response = (wfs_http_response){0};
    call->is_done = true;
    return 0;
}

static int on_redirect(struct call *call, wfs_exchange *exchange, wfs_error *error)
{
    const wfs_http_request *request = call->request;
    WFS_AUTOFREE char *location = wfs_exchange_location(exchange);
    wfs_url_origin from;
    wfs_url_origin to;
    if (!location || !wfs_url_origin_of(location, &to) || !wfs_url_origin_of(exchange->url, &from))
        return wfs_fail(error, EPROTO, "%s: is redirected to what is no HTTP URL", request->name);
    if (from.is_tls && !to.is_tls)
        return wfs_fail(error, EPROTO, "%s: is redirected from https to http, which is not safe",
                        request->name);
    if (exchange->redirect_count == MAX_REDIRECTS)
        return wfs_fail(error, ELOOP, "%s: is redirected more than %d times", request->name,
                        MAX_REDIRECTS);
    bool leaves = !wfs_url_same_origin(exchange->url, location);
    if (leaves && request->redirects == WFS_REDIRECT_WITHIN_ORIGIN) {
        exchange->response.location = WFS_STEAL(location);
        return answer_with(call, exchange);
    }
    wfs_exchange next = {.request = request,
                         .multi = call->multi,
                         .redirect_count = exchange->redirect_count + 1,
                         .has_left_origin = exchange->has_left_origin || leaves};
    wfs_exchange_clear(exchange);
    *exchange = next;
    return wfs_exchange_start(exchange, location, false, error);
}

static bool is_redirect(const wfs_http_response *response)
{
    long status = response->status;
    return (status == 301 || status == 302 || status == 303 || status == 307 || status == 308) &&
           wfs_http_header(response, "Location");
}

static bool may_pass(long status)
{
    return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 505);
}

static bool is_full(const wfs_http_range *range)
{
    return range && range->filled == range->length;
}

static int on_end(struct call *call, wfs_exchange *exchange, CURLcode code, wfs_error *error)
{
    const wfs_http_request *request = call->request;
    const wfs_http_response *response = &exchange->response;
    if (exchange->refusal.code)
        return wfs_fail_with(error, &exchange->refusal);
    if (exchange->has_enough)
        code = CURLE_OK;
    if (code == CURLE_OK && !exchange->answered)
        code = CURLE_GOT_NOTHING;
    if (code != CURLE_OK)
        return on_transport_failure(call, exchange, code, error);
    learn_from(exchange);
    if (is_redirect(response) && request->redirects != WFS_REDIRECT_NEVER)
        return on_redirect(call, exchange, error);
    if (may_pass(response->status)) {
        char cause[32];
        snprintf(cause, sizeof(cause), "HTTP %ld", response->status);
        return retry_later(call, exchange, cause, error);
    }
    if (request->range && (response->status == 412 || response->status == 416))
        return wfs_fail_replaced(error, request->name);
    if (request->range && wfs_http_succeeded(response) && !is_full(request->range))
        return retry_later(call, exchange, "the answer was cut short", error);
    return answer_with(call, exchange);
}

static int take_ended(struct call *call, wfs_error *error)
{
    int left;
    for (CURLMsg *ended;
         !call->is_done && (ended = wfs_curl.multi_info_read(call->multi, &left));) {
        char *exchange;
        wfs_curl.easy_getinfo(ended->easy_handle, CURLINFO_PRIVATE, &exchange);
        WFS_TRY(on_end(call, (wfs_exchange *)exchange, ended->data.result, error));
    }
    return 0;
}

static int check_time(struct call *call, double now, wfs_error *error)
{
    for (wfs_exchange *at = call->exchanges; at < call->exchanges + MAX_EXCHANGES; at++)
        if (at->easy && now - at->heard > DEAD_SILENCE * (1 + call->failures))
            WFS_TRY(retry_later(call, at, "no answer", error));
    if (now > call->deadline)
        return wfs_fail(error, ETIMEDOUT, "%s: gave up after %.0f s: %s", call->request->name,
                        call->request->timeout, call->last_failure);
    return 0;
}

static void note_gain(struct call *call)
{
    const wfs_http_range *range = call->request->range;
    if (!range || range->filled == call->filled)
        return;
    call->filled = range->filled;
    call->failures = 0;
    call->deadline = wfs_now() + call->request->timeout;
}

static int run(struct call *call, wfs_error *error)
{
    for (;;) {
        int running;
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, call->request->name);
        WFS_TRY(start_if_due(call, wfs_now(), error));
        if (wfs_curl.multi_perform(call->multi, &running) != CURLM_OK)
            return wfs_fail_memory(error);
        note_gain(call);
        WFS_TRY(take_ended(call, error));
        if (is_full(call->request->range))
            call->response->status = 206;
        if (call->is_done || is_full(call->request->range))
            return 0;
        WFS_TRY(check_time(call, wfs_now(), error));
        wfs_curl.multi_poll(call->multi, NULL, 0, (int)(WFS_INTERRUPT_PERIOD * 1000), NULL);
    }
}

/* A TLS library writes to a closed socket without MSG_NOSIGNAL, and the signal goes to the thread
 * that wrote. It is blocked meanwhile, and taken before it could end the program. */
static int run_without_sigpipe(struct call *call, wfs_error *error)
{
    sigset_t sigpipe;
    sigset_t before;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &before);
    int result = run(call, error);
    for (size_t i = 0; i < MAX_EXCHANGES; i++)
        wfs_exchange_clear(&call->exchanges[i]);
    wfs_curl_give_back_multi(call->multi);
    if (!sigismember(&before, SIGPIPE)) {
        sigtimedwait(&sigpipe, NULL, &(struct timespec){0});
        pthread_sigmask(SIG_UNBLOCK, &sigpipe, NULL);
    }
    return result;
}

int wfs_http_perform(const wfs_http_request *request, wfs_http_response *response, wfs_error *error)
{
    wfs_url_origin origin;
    wfs_http_response_clear(response);
    WFS_TRY(wfs_curl_load(error));
    if (!wfs_url_origin_of(request->url, &origin))
        return wfs_fail(error, EINVAL, "%s: its address is no valid http:// or https:// URL",
                        request->name);
    struct call call = {.request = request,
                        .response = response,
                        .multi = wfs_curl_take_multi(),
                        .hedges = !wfs_getenv_flag("WEIGHTFS_NO_HEDGING"),
                        .deadline = wfs_now() + request->timeout,
                        .last_failure = "no answer"};
    if (!call.multi)
        return wfs_fail_memory(error);
    return run_without_sigpipe(&call, error);
}

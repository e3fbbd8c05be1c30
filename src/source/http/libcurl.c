#include "source/http/libcurl.h"

#include <dlfcn.h>

#include "base/cleanup.h"
#include "base/fork.h"
#include "base/size.h"

#ifdef WFS_BUNDLED_CURL
#define LIBRARY "$ORIGIN/libweightfs-curl.so"
#else
#define LIBRARY "libcurl.so.4"
#endif
/* Enough for a store, the host that it redirects to, and a second try at each. */
#define CONNECTIONS_PER_MULTI 4L

struct wfs_curl wfs_curl;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static wfs_error load_error;
static void (*openssl_thread_stop)(void); /* NULL if libcurl has another TLS library */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the pool */
static CURLM *pool[256];
static size_t pool_count;

WFS_HOLD_ACROSS_FORK(&lock, pool_count = 0)

static void load(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    bool is_whole = library != NULL;
#define FIND(name) is_whole = is_whole && (wfs_curl.name = dlsym(library, "curl_" #name));
    WFS_CURL_FUNCTIONS(FIND)
    if (is_whole)
        openssl_thread_stop = dlsym(library, "OPENSSL_thread_stop");
    if (!is_whole)
        wfs_error_set(&load_error, ENOTSUP, "a URL needs libcurl 7.66 or later: %s", dlerror());
    else if (wfs_curl.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        wfs_error_set(&load_error, EIO, "libcurl could not be initialised");
}

int wfs_curl_load(wfs_error *error)
{
    pthread_once(&once, load);
    return load_error.code ? wfs_fail_with(error, &load_error) : 0;
}

static CURLM *take_from_pool(void)
{
    WFS_LOCK(&lock);
    return pool_count ? pool[--pool_count] : NULL;
}

CURLM *wfs_curl_take_multi(void)
{
    CURLM *multi = take_from_pool();
    if (multi)
        return multi;
    multi = wfs_curl.multi_init();
    if (multi)
        wfs_curl.multi_setopt(multi, CURLMOPT_MAXCONNECTS, CONNECTIONS_PER_MULTI);
    return multi;
}

static bool add_to_pool(CURLM *multi)
{
    WFS_LOCK(&lock);
    if (pool_count == WFS_COUNT(pool))
        return false;
    pool[pool_count++] = multi;
    return true;
}

void wfs_curl_give_back_multi(CURLM *multi)
{
    if (!add_to_pool(multi))
        wfs_curl.multi_cleanup(multi);
    /* OpenSSL would free this thread's state as the thread ends, which may be while the process's
     * exit takes OpenSSL apart. */
    if (openssl_thread_stop)
        openssl_thread_stop();
}

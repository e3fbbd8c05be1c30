#include "preload/offer.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <weightfs/checkpoint.h>

#include "base/cleanup.h"
#include "base/hash.h"
#include "client/pointer.h"
#include "preload/tally.h"

#define LIBRARY "libweightfs.so.0"

static struct {
    pthread_once_t counted;
    wfs_tally *tally; /* or NULL */
    pthread_once_t loaded;
    __typeof__(wfs_copy_from_mapping) *copy;
    _Atomic(wfs_engine *) engine;
    wfs_error failure; /* why there is none */
} run = {.counted = PTHREAD_ONCE_INIT, .loaded = PTHREAD_ONCE_INIT};

static void open_tally(void)
{
    char *path = secure_getenv(WFS_TALLY_VARIABLE);
    uint64_t token = path ? strtoull(path, &path, 16) : 0;
    WFS_AUTOCLOSE int fd =
        token && *path ? open(path + 1, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK) : -1;
    uint64_t found;
    if (fd < 0 || pread(fd, &found, sizeof(found), 0) != sizeof(found) || found != token)
        return;
    void *tally = mmap(NULL, sizeof(wfs_tally), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    run.tally = tally == MAP_FAILED ? NULL : tally;
}

static wfs_count *count_for(const char *reason)
{
    uint64_t key = wfs_hash_string(0, reason) | 1;
    struct wfs_left *row = run.tally->left;
    for (; row < &run.tally->left[WFS_TALLY_REASONS - 1] && row->key != key; row++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&row->key, &found, key))
            snprintf(row->reason, sizeof(row->reason), "%.*s", (int)sizeof(row->reason) - 1,
                     reason);
        if (!found || found == key)
            break;
    }
    return &row->count;
}

/* REASON is NULL for a copy that was carried. */
static void record(const wfs_offer *offer, const char *reason)
{
    if (!run.tally)
        return;
    wfs_count *count = reason ? count_for(reason) : &run.tally->carried;
    count->bytes += offer->length;
    count->copies++;
}

/* The one beside this file: the system may have another release. */
static void load_library(void)
{
    Dl_info self;
    char path[PATH_MAX];
    const char *slash = dladdr(&run, &self) ? strrchr(self.dli_fname, '/') : NULL;
    snprintf(path, sizeof(path), "%.*s" LIBRARY, slash ? (int)(slash + 1 - self.dli_fname) : 0,
             slash ? self.dli_fname : "");
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    __typeof__(wfs_engine_new) *make = library ? dlsym(library, "wfs_engine_new") : NULL;
    if (make && (run.copy = dlsym(library, "wfs_copy_from_mapping")))
        run.engine = make(NULL, &run.failure);
    else
        snprintf(run.failure.message, sizeof(run.failure.message), "%s", dlerror());
}

static bool try_offer(const wfs_offer *offer)
{
    pthread_once(&run.counted, open_tally);
    bool is_short = offer->length < WFS_MIN_POINTER_COPY;
    if (!is_short)
        pthread_once(&run.loaded, load_library);
    if (!run.engine) {
        if (offer->is_upload)
            record(offer, is_short ? WFS_TOO_SHORT : run.failure.message);
        return false;
    }
    wfs_error error;
    int result = run.copy(run.engine, offer->to, offer->from, offer->length, offer->stream,
                          run.tally ? &error : NULL);
    if (result == 0 || offer->is_upload || !(is_short || result == -EINVAL))
        record(offer, result == 0 ? NULL : error.message);
    return result == 0;
}

bool wfs_offer_is_taken(const wfs_offer *offer)
{
    /* The library's own copies come through the hooks too. */
    static _Thread_local bool is_inside;
    if (is_inside || !offer->length)
        return false;
    int code = errno;
    is_inside = true;
    bool is_taken = try_offer(offer);
    is_inside = false;
    errno = code;
    return is_taken;
}

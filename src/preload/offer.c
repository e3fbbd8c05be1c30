#include "preload/offer.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <weightfs/checkpoint.h>

#include "client/pointer.h"
#include "preload/interpose.h"
#include "preload/tally.h"

/* From the directory of this file. The system may have another release. */
#define LIBRARY "../libweightfs.so.0"

static struct {
    wfs_once loaded;
    __typeof__(wfs_copy_from_mapping) *copy;
    _Atomic(wfs_engine *) engine;
    wfs_error failure; /* why there is none */
} run;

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
        run.engine = make(getenv(WFS_OPTIONS_VARIABLE), &run.failure);
    else
        snprintf(run.failure.message, sizeof(run.failure.message), "%s", dlerror());
}

static bool try_offer(const wfs_offer *offer)
{
    bool is_short = offer->length < WFS_MIN_POINTER_COPY;
    if (!is_short)
        wfs_call_once(&run.loaded, load_library);
    if (!run.engine) {
        if (offer->is_upload)
            wfs_tally_record(offer->length, is_short ? WFS_TOO_SHORT : run.failure.message);
        return false;
    }
    wfs_error error;
    bool is_counted = wfs_tally_is_open();
    int result = run.copy(run.engine, offer->to, offer->from, offer->length, offer->stream,
                          is_counted ? &error : NULL);
    if (result == 0 || offer->is_upload || !(is_short || result == -EINVAL))
        wfs_tally_record(offer->length, result == 0 ? NULL : error.message);
    return result == 0;
}

bool wfs_offer_is_taken(const wfs_offer *offer)
{
    if (!offer->length)
        return false;
    int code = errno;
    bool is_taken = try_offer(offer);
    errno = code;
    return is_taken;
}

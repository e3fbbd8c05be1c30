#include "preload/intercepted_copy.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <weightfs/resident.h>

#include "lib/pointer.h"
#include "preload/interpose.h"
#include "preload/run_stats.h"

/* From the directory of this file. The system may have another release. */
#define LIBRARY "../" WFS_LIBRARY_NAME

static struct {
    wfs_once loaded;
    __typeof__(wfs_copy_from_mapping) *copy;
    __typeof__(wfs_evict) *evict;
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
    if (make && (run.copy = dlsym(library, "wfs_copy_from_mapping")) &&
        (run.evict = dlsym(library, "wfs_evict")))
        run.engine = make(getenv(WFS_OPTIONS_VARIABLE), &run.failure);
    else
        snprintf(run.failure.message, sizeof(run.failure.message), "%s", dlerror());
}

static bool try_copy(const wfs_intercepted_copy *copy)
{
    bool is_short = copy->length < WFS_MIN_POINTER_COPY;
    if (!is_short)
        wfs_call_once(&run.loaded, load_library);
    if (!run.engine) {
        if (copy->is_upload)
            wfs_run_stats_record(copy->length, is_short ? WFS_TOO_SHORT : run.failure.message);
        return false;
    }
    wfs_error error;
    bool is_counted = wfs_run_stats_is_open();
    int result = run.copy(run.engine, copy->to, copy->from, copy->length, copy->stream,
                          is_counted ? &error : NULL);
    if (result == 0 || copy->is_upload || !(is_short || result == -EINVAL))
        wfs_run_stats_record(copy->length, result == 0 ? NULL : error.message);
    return result == 0;
}

bool wfs_intercepted_copy_is_taken(const wfs_intercepted_copy *copy)
{
    if (!copy->length)
        return false;
    int code = errno;
    bool is_taken = try_copy(copy);
    errno = code;
    return is_taken;
}

/* Even if this frees nothing, another thread's call may just have. */
bool wfs_make_room(int gpu)
{
    if (gpu < 0)
        return false;
    int code = errno;
    wfs_call_once(&run.loaded, load_library);
    char device[32];
    snprintf(device, sizeof(device), "cuda:%d", gpu);
    bool has_asked =
        run.evict && run.evict(NULL, device, WFS_EVICT_ALL | WFS_EVICT_SPARE_KEPT, NULL, NULL) == 0;
    errno = code;
    return has_asked;
}

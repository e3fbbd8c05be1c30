#include "lib/engine.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>

#include "backend/cuda/gpu.h"
#include "base/size.h"

const char *wfs_version(void)
{
    return WFS_VERSION;
}

wfs_engine *wfs_engine_new(const char *options, wfs_error *error)
{
    WFS_AUTOPTR(wfs_engine) engine = calloc(1, sizeof(*engine));
    if (!engine)
        return wfs_fail_memory_null(error);
    *engine = (wfs_engine){.refs = 1, .extents.lock = PTHREAD_MUTEX_INITIALIZER};
    wfs_settings settings;
    if (wfs_settings_init(&settings, error) < 0 ||
        wfs_settings_apply_list(&settings, options, error) < 0 ||
        wfs_devices_open(&engine->devices, &settings, wfs_cuda_backend_new, error) < 0)
        return NULL;
    return WFS_STEAL(engine);
}

wfs_engine *wfs_engine_ref(wfs_engine *engine)
{
    wfs_refs_take(&engine->refs);
    return engine;
}

void wfs_engine_unref(wfs_engine *engine)
{
    if (!engine || !wfs_refs_drop(&engine->refs))
        return;
    wfs_devices_clear(&engine->devices);
    wfs_extents_clear(&engine->extents);
    free(engine);
}

uint64_t wfs_engine_headroom(wfs_engine *engine, const char *device)
{
    wfs_error error;
    wfs_device named;
    if (wfs_device_parse(device, &named, &error) < 0)
        return WFS_HEADROOM_NONE;
    if (named.type == WFS_DEVICE_CPU)
        return wfs_host_budget_headroom(engine->devices.host_budget);
    wfs_backend *backend;
    wfs_memory memory;
    if (wfs_devices_get(&engine->devices, &named, NULL, &backend, &error) < 0 ||
        backend->memory(backend, &memory, NULL, &error) < 0)
        return WFS_HEADROOM_NONE;
    return wfs_min(engine->devices.settings.gpu_limit, memory.free);
}

int wfs_device_ordinal(const char *text, int *ordinal, wfs_error *error)
{
    static const char prefix[] = "cuda:";
    text = text ? text : "";
    *ordinal = strcmp(text, "cpu") == 0 ? -1 : 0;
    if (*ordinal < 0 || strcmp(text, "cuda") == 0)
        return 0;
    if (strncmp(text, prefix, strlen(prefix)) == 0 &&
        isdigit((unsigned char)text[strlen(prefix)])) {
        char *end;
        unsigned long number = strtoul(text + strlen(prefix), &end, 10);
        *ordinal = (int)wfs_min(number, INT_MAX);
        if (!*end && number <= INT_MAX)
            return 0;
    }
    return wfs_fail(error, EINVAL, "\"%s\" is no device: give cpu, cuda or cuda:N", text);
}

int wfs_device_parse(const char *text, wfs_device *device, wfs_error *error)
{
    int ordinal;
    WFS_TRY(wfs_device_ordinal(text, &ordinal, error));
    *device = (wfs_device){.type = WFS_DEVICE_CPU};
    if (ordinal < 0)
        return 0;
    return wfs_gpu_identify(ordinal, device, error);
}

/* The environment variables that remote sources read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* Half of what the cache's disk has free for it. */
#define WFS_CACHE_LIMIT_AUTO UINT64_MAX

typedef struct wfs_remote_settings {
    uint64_t cache_limit; /* WEIGHTFS_CACHE_LIMIT, in bytes; 0 turns the cache off */
    unsigned connections; /* WEIGHTFS_CONNECTIONS */
    double timeout;       /* WEIGHTFS_NETWORK_TIMEOUT: seconds that a request may gain nothing */
} wfs_remote_settings;

int wfs_remote_settings_read(wfs_remote_settings *settings, wfs_error *error);

/* The value of the first of these variables that is set and not empty, or NULL. */
#define wfs_getenv(...) wfs_getenv_first((const char *const[]){__VA_ARGS__, NULL})
const char *wfs_getenv_first(const char *const *names);
/* Whether NAME is 1, ON, YES or TRUE, in either case. */
bool wfs_getenv_flag(const char *name);

/* Borrowed bytes that need not end in a NUL, and may hold one. */
#pragma once

#include <stdbool.h>
#include <string.h>

typedef struct wfs_slice {
    const char *bytes;
    size_t length;
} wfs_slice;

/* For "%.*s": long enough to recognise a name by. */
#define WFS_SLICE_ARGS(slice) (int)((slice).length < 300 ? (slice).length : 300), (slice).bytes

static inline wfs_slice wfs_slice_of(const char *string)
{
    return (wfs_slice){string, strlen(string)};
}

static inline bool wfs_slice_starts(wfs_slice slice, const char *prefix)
{
    return slice.length >= strlen(prefix) && memcmp(slice.bytes, prefix, strlen(prefix)) == 0;
}

static inline bool wfs_slice_ends(wfs_slice slice, const char *suffix)
{
    size_t length = strlen(suffix);
    return slice.length >= length &&
           memcmp(slice.bytes + slice.length - length, suffix, length) == 0;
}

static inline bool wfs_slice_is(wfs_slice slice, const char *string)
{
    return slice.length == strlen(string) && wfs_slice_starts(slice, string);
}

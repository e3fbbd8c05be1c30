/* Offering a program's copy to libweightfs, which is loaded for the first that might be weights, or
 * for the first allocation that fails. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* What `weightfsctl run -o` gives the engine of each process. */
#define WFS_OPTIONS_VARIABLE "WEIGHTFS_RUN_OPTIONS"

typedef struct wfs_intercepted_copy {
    void *to;
    const void *from;
    size_t length;
    void *stream;
    bool is_upload; /* else the call does not say in which direction it copies */
} wfs_intercepted_copy;

/* Whether the copy has been made. */
bool wfs_intercepted_copy_is_taken(const wfs_intercepted_copy *copy);
/* Evicts the idle resident copies on that GPU, which may be -1. False if nobody could be asked. */
bool wfs_make_room(int gpu);

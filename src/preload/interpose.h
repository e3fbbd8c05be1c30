/* What it takes to live in any program that uses glibc.
 *
 * The library asks for no version of any symbol, so an older glibc than the build's loads it. It
 * may therefore call only what libc and libdl have always had. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#define WFS_EXPORTED __attribute__((visibility("default")))

/* AddressSanitizer ends a program in which another library precedes it, lest that hide its
 * functions. This one passes on all that it shares with the sanitizer. */
#define WFS_ASAN_OPTION "verify_asan_link_order=0"

typedef void *wfs_finder(void *handle, const char *name);

/* libc's dlsym. Its RTLD_NEXT starts after this library. */
wfs_finder *wfs_libc_dlsym(void);
/* The dlsym that the program would have called, which may be another preloaded library's. */
wfs_finder *wfs_next_dlsym(void);

/* pthread_once, which libc lacks before 2.34. Zero has not run. */
typedef struct wfs_once {
    atomic_bool has_run;
    pthread_mutex_t lock;
} wfs_once;

void wfs_call_once(wfs_once *once, void (*function)(void));

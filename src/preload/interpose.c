#include "preload/interpose.h"

#include <dlfcn.h>

#include "base/cleanup.h"
#include "base/size.h"

/* A sanitizer calls dlsym before any constructor has run. */
wfs_finder *wfs_libc_dlsym(void)
{
    static const char *const versions[] = {"GLIBC_2.2.5", "GLIBC_2.17", "GLIBC_2.34"};
    static _Atomic(wfs_finder *) libc;
    for (size_t i = 0; !libc && i < WFS_COUNT(versions); i++)
        libc = dlvsym(RTLD_NEXT, "dlsym", versions[i]);
    return libc;
}

wfs_finder *wfs_next_dlsym(void)
{
    static _Atomic(wfs_finder *) next;
    if (!next)
        next = wfs_libc_dlsym()(RTLD_NEXT, "dlsym");
    return next;
}

void wfs_call_once(wfs_once *once, void (*function)(void))
{
    if (once->has_run)
        return;
    WFS_LOCK(&once->lock);
    if (!once->has_run)
        function();
    once->has_run = true;
}

/* For a program that is given an ASAN_OPTIONS of its own, as by a test runner. */
/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the sanitizer's name */
WFS_EXPORTED const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return WFS_ASAN_OPTION;
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

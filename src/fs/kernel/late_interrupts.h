/* libfuse keeps an interrupt that comes too late until the next request, and does not free it if
 * none follows. So the leak check passes over what a thread allocates for an interrupt, and still
 * sees any other request that was left unanswered. */
#pragma once

#include <linux/fuse.h>
#include <stdbool.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

/* For each request, on the thread that has just read it. */
static inline void wfs_excuse_if_interrupt(const struct fuse_in_header *request)
{
#ifdef __SANITIZE_ADDRESS__
    static _Thread_local bool is_excused;
    bool is_interrupt = request->opcode == FUSE_INTERRUPT;
    if (is_interrupt != is_excused)
        (is_interrupt ? __lsan_disable : __lsan_enable)();
    is_excused = is_interrupt;
#endif
}

/* Making and passing on errors. Functions return 0 or a negated errno, and fill a wfs_error. */
#pragma once

#include <errno.h>

#include <weightfs/error.h>

/* ERROR may be NULL, and may be among the arguments. Control characters and invalid UTF-8 are
 * escaped, so names from files are safe to pass. A long message loses its middle. */
void wfs_error_set(wfs_error *error, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Writes "weightfs: " and a line to stderr, escaped like an error's message. */
void wfs_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Sets the error and yields -CODE. With errno as CODE, %m names it. */
#define wfs_fail(error, code, ...)                                                                 \
    ({                                                                                             \
        int code_ = (code);                                                                        \
        wfs_error_set((error), code_, __VA_ARGS__);                                                \
        code_ > 0 ? -code_ : -EIO;                                                                 \
    })

#define wfs_fail_memory(error) wfs_fail((error), ENOMEM, "out of memory")

/* The same for functions that return a pointer. */
#define wfs_fail_null(error, ...) (wfs_error_set((error), __VA_ARGS__), NULL)
#define wfs_fail_memory_null(error) wfs_fail_null((error), ENOMEM, "out of memory")

/* Hands CAUSE on to ERROR and yields its negated code. */
static inline int wfs_fail_with(wfs_error *error, const wfs_error *cause)
{
    if (error != cause && error)
        *error = *cause;
    return cause->code > 0 ? -cause->code : -EIO;
}

/* Returns from the calling function if CALL fails. */
#define WFS_TRY(call)                                                                              \
    do {                                                                                           \
        int result_ = (call);                                                                      \
        if (result_ < 0)                                                                           \
            return result_;                                                                        \
    } while (0)

/* How libweightfs reports a failure: an errno value and a message for the user.
 *
 * A function that returns int gives 0 or a negated errno; one that returns a pointer gives NULL.
 * Either way it fills the caller's wfs_error, which may be NULL. */
#ifndef WEIGHTFS_ERROR_H
#define WEIGHTFS_ERROR_H

#ifdef __cplusplus
#define WFS_API extern "C" __attribute__((visibility("default")))
#else
#define WFS_API __attribute__((visibility("default")))
#endif

#define WFS_MESSAGE_SIZE 1024

typedef struct wfs_error {
    int code;                       /* a positive errno value */
    char message[WFS_MESSAGE_SIZE]; /* one line of UTF-8 without control characters */
} wfs_error;

#endif

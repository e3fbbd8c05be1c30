/* A bucket of S3 or of a compatible store, and signed requests to it. */
#pragma once

#include "source/stores/protocol.h"
#include "source/stores/s3/credentials.h"

typedef struct wfs_region {
    char text[64];
} wfs_region;

/* Owns all that it points to. */
typedef struct wfs_bucket {
    char *name;
    char *endpoint;  /* NULL for AWS's own */
    bool is_in_host; /* the name is, and not in the path */
    wfs_profile profile;
    double timeout;

    wfs_request_lock lock; /* guards the rest */
    wfs_region region;
    wfs_credentials *credentials; /* NULL until the first request; replaced whole */
    double renew_at;              /* by wfs_now */
} wfs_bucket;

/* Sets the rest from the environment and the profile, for a bucket that has its name and timeout.
 */
int wfs_bucket_init(wfs_bucket *bucket, wfs_error *error);
void wfs_bucket_clear(wfs_bucket *bucket);

/* Performs REQUEST for KEY, which is "" for the bucket, with QUERY, which is "" or starts with "?".
 * It finds the bucket's region, and renews credentials. Fails unless the status is a success, or
 * the 416 of an empty object's probe. */
int wfs_bucket_request(wfs_bucket *bucket, const char *key, const char *query,
                       wfs_http_request request, wfs_http_response *response, wfs_error *error);

/* AWS credentials, from the first of these that is set, as in AWS's own tools: the environment's
 * keys; a web identity; the profile's credential_process or keys; a container's agent. With none,
 * requests are anonymous. An instance's metadata service is never asked. */
#pragma once

#include "source/stores/s3/profile.h"

/* Owns its strings. Zero is anonymous. */
typedef struct wfs_credentials {
    char *key_id;
    char *secret;
    char *session_token; /* or NULL */
    int64_t expires;     /* seconds since 1970, or 0 for never */
} wfs_credentials;

typedef struct wfs_credentials_query {
    const char *name; /* for messages */
    const wfs_profile *profile;
    const char *region;
    double timeout;
} wfs_credentials_query;

int wfs_credentials_find(const wfs_credentials_query *query, wfs_credentials *credentials,
                         wfs_error *error);
void wfs_credentials_clear(wfs_credentials *credentials);

/* The endpoint that the user has set for "s3" or "sts", or NULL. */
const char *wfs_aws_endpoint(const wfs_profile *profile, const char *service);
const char *wfs_aws_domain(const char *region);

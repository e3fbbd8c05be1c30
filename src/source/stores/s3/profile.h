/* The chosen profile in AWS's two files of settings, ~/.aws/credentials and ~/.aws/config. */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* Zero is empty. */
typedef struct wfs_profile {
    char name[128];
    /* "key", NUL, "value", NUL, and so on, with those of the credentials first. A setting that is
     * indented under another has a key such as "s3.addressing_style". */
    wfs_text settings;
    bool has_credentials_file_keys; /* which, unlike the config's, come before a credential_process
                                     */
} wfs_profile;

/* Fails if AWS_PROFILE names one that neither file has. */
int wfs_profile_read(wfs_profile *profile, wfs_error *error);
void wfs_profile_clear(wfs_profile *profile);
/* The environment's VARIABLE, which may be NULL, or else the profile's KEY. NULL if neither is set.
 */
const char *wfs_profile_get(const wfs_profile *profile, const char *variable, const char *key);

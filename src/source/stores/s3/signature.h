/* AWS Signature Version 4 for a GET from S3. libcurl has its own, but several of its releases sign
 * an escaped "+" in a query wrongly. */
#pragma once

#include "source/stores/s3/credentials.h"

/* Appends the headers that sign URL, each as a line. Its path and query are signed as they stand,
 * so they must be escaped by wfs_url_escape, with the parameters in order. */
void wfs_sign(const wfs_credentials *credentials, const char *region, const char *url,
              wfs_text *headers);

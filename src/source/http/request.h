/* A request, seen through to its answer on the calling thread.
 *
 * Redirects are followed here and not by libcurl, so that credentials stay with their origin and
 * TLS is never given up. What may pass (429, 5xx, a cut connection) is tried again on a new
 * connection, after a jittered pause that doubles, until the request has gained nothing for its
 * timeout. A try that is far slower than this process's other requests gets a rival on another
 * connection, and the first to answer wins. A range is taken up where it stopped. */
#pragma once

#include "source/http/message.h"

/* Succeeds with any final answer, such as a 404, which is then the caller's to judge. With a range
 * and a successful status, the range is full. -ESTALE if the object is not the expected version;
 * -ECANCELED if the thread is interrupted. RESPONSE is cleared first. */
int wfs_http_perform(const wfs_http_request *request, wfs_http_response *response,
                     wfs_error *error);

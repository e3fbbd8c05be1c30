/* A status in Prometheus's text format. */
#pragma once

#include "base/text.h"
#include "format/io/json_scan.h"

/* STATUS is the document of `weightfsctl status --json`. */
void wfs_metrics_text(wfs_text *out, const json_t *status);

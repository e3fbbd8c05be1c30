/* What a model's configuration says of its quantisation, where the tensors alone leave it open. */
#pragma once

#include "format/discover/fileset.h"
#include "format/io/json_scan.h"

static const char *const wfs_config_names[] = {"config.json", "quantize_config.json"};

/* Remembers the last one that was asked for. Zero is ready for use. */
typedef struct wfs_configs {
    const wfs_fileset *fileset; /* unless NULL, only its files are read */
    char *directory;
    json_t *root;
    json_t *found;
} wfs_configs;

void wfs_configs_clear(wfs_configs *configs);
/* Points CONFIG at the object that describes the quantisation of the files beside SOURCE, or NULL.
 * It is valid until the next call. */
int wfs_configs_find(wfs_configs *configs, const wfs_source *source, json_t **config,
                     wfs_error *error);

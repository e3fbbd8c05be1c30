/* Finds what is written about a checkpoint's quantisation: in the configuration files beside it,
 * and in its metadata. What that means is for schemes/settings.h. */
#pragma once

#include "format/files/fileset.h"
#include "format/io/json_scan.h"
#include "format/manifest.h"

/* The first is a whole model's, and the others are about quantisation alone. */
static const char *const wfs_config_names[] = {"config.json", "quantize_config.json",
                                               "quantization_config.json", "quant_config.json",
                                               "hf_quant_config.json"};

/* One object of settings. */
typedef struct wfs_section {
    json_t *settings;
    const char *place; /* for messages */
    bool is_mlx;       /* under the key that MLX reads before any other */
} wfs_section;

#define WFS_MAX_SECTIONS 8

/* Owns the JSON. Zero is empty. */
typedef struct wfs_config {
    wfs_section sections[WFS_MAX_SECTIONS];
    size_t count;
    json_t *comfy; /* ComfyUI's description of each layer, or NULL */
} wfs_config;

void wfs_config_clear(wfs_config *config);
/* Unless FILESET is NULL, only its files may be read. */
int wfs_config_read(wfs_config *config, const wfs_manifest *checkpoint, const wfs_fileset *fileset,
                    wfs_error *error);
/* Fails if the metadata say that the weights are rotated. */
int wfs_config_check_metadata(const wfs_manifest *checkpoint, wfs_error *error);

/* Parses the file NAME with the next, and leaves ROOT as it is if there is none. The caller
 * releases ROOT, even on failure. */
int wfs_config_load(wfs_store *store, const char *directory, const char *name,
                    const wfs_fileset *fileset, json_t **root, wfs_error *error);
/* Parses an object as Python writes it. Its numbers are reals, but for NaN and the infinities,
 * which become strings. PLACE goes into messages. */
int wfs_config_parse(wfs_slice text, const char *place, json_t **object, wfs_error *error);

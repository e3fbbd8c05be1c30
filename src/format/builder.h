/* What a format's reader describes one file to. The builder copies whatever it is given. */
#pragma once

#include "format/json_scan.h"
#include "format/model.h"

/* Limits on one checkpoint, far above what any published model needs. */
#define WFS_MAX_TENSORS 2000000
#define WFS_MAX_NAME 65535
#define WFS_MAX_DTYPE_NAME 63
#define WFS_MAX_METADATA 1000000

typedef struct wfs_builder {
    wfs_model *model;
    wfs_source *source; /* the file being read, held meanwhile */
    size_t shard;       /* its place among the checkpoint's files, from 0 */
    size_t shard_count;
    wfs_table metadata_keys;
} wfs_builder;

typedef struct wfs_tensor_spec {
    wfs_slice name;
    bool made_up_name;
    wfs_dtype dtype;
    wfs_slice dtype_name; /* for WFS_DTYPE_UNKNOWN, which earns a warning */
    const uint64_t *shape;
    size_t rank;
    uint64_t size;
    uint64_t source_offset;     /* of a plain copy, which must lie inside the file */
    const wfs_decoder *decoder; /* or NULL */
} wfs_tensor_spec;

void wfs_builder_clear(wfs_builder *builder);
int wfs_builder_tensor(wfs_builder *builder, const wfs_tensor_spec *spec, wfs_error *error);
/* JSON is valid and free of control characters. The first value of a key stays. */
int wfs_builder_metadata(wfs_builder *builder, wfs_slice key, const char *json, wfs_error *error);
/* Notes a sentence, unless it has been said already or very many have. */
void wfs_model_warn(wfs_model *model, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Gives each tensor its file name and its place in the layout. LABEL names the checkpoint. */
int wfs_model_finish(wfs_model *model, const char *label, wfs_error *error);

/* A warning, and a failure, that begin with the path of the file being read. */
#define wfs_builder_warn(builder, format, ...)                                                     \
    wfs_model_warn((builder)->model, "%s: " format, wfs_source_path((builder)->source),            \
                   ##__VA_ARGS__)
#define wfs_builder_fail(builder, error, format, ...)                                              \
    wfs_fail((error), EIO, "%s: " format, wfs_source_path((builder)->source), ##__VA_ARGS__)

/* The failure for a file that should have EXPECTED bytes but has fewer. */
int wfs_builder_truncated(const wfs_builder *builder, uint64_t expected, wfs_error *error);

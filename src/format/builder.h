/* What a format's reader describes one file to. The builder copies whatever it is given. */
#pragma once

#include "base/slice.h"
#include "base/text.h"
#include "format/io/head.h"
#include "format/manifest.h"

/* Limits on one checkpoint, far above what any published model needs. */
#define WFS_MAX_TENSORS 2000000
#define WFS_MAX_NAME 65535
#define WFS_MAX_METADATA 1000000
/* The bytes that zero or overlapping strides may add to what is stored. */
#define WFS_MAX_REPEATED ((uint64_t)16 << 30)
/* A tensor that is both strided and deflated is inflated once for each band of it that is cached.
 */
#define WFS_MAX_STRIDED_DEFLATED ((uint64_t)2 << 30)

/* Tensors that are left out for one reason, and have not been told yet. */
typedef struct wfs_left_out {
    wfs_text reason;
    wfs_text names;
    size_t unnamed; /* those after the last that there was room to name */
} wfs_left_out;

typedef struct wfs_builder {
    wfs_manifest *manifest;
    const struct wfs_fileset *fileset; /* NULL for a shard that is read ahead */
    wfs_table companions; /* each one's number among the sources, by the name that it is given */
    wfs_source *source;   /* the file being read, held meanwhile */
    const wfs_head *head; /* its start, while its reader runs */
    size_t shard;         /* its place among the checkpoint's files, from 0 */
    size_t shard_count;
    wfs_table metadata_keys; /* each one's number */
    uint64_t repeated;       /* towards WFS_MAX_REPEATED */
    wfs_left_out left_out;
    bool verifies; /* the checksums that a container keeps are compared with all of its data */
    bool warned_dtypes[WFS_DTYPE_COUNT];
    uint8_t warned_wholes; /* a bit for each wfs_whole */
} wfs_builder;

typedef struct wfs_tensor_spec {
    wfs_slice name;
    wfs_naming naming;
    wfs_whole part_of;
    wfs_dtype dtype;
    wfs_slice dtype_name; /* for WFS_DTYPE_UNKNOWN, which earns a warning */
    bool numpy_dtype;     /* NumPy knows that name */
    const uint64_t *shape;
    size_t rank;
    uint64_t size;
    uint64_t source_offset;     /* of a plain copy, which must lie inside the file */
    const wfs_decoder *decoder; /* or NULL */
} wfs_tensor_spec;

/* Gives SPEC, whose dtype and rank are set, torch's SHAPE. torch counts a pair of F4 as one
 * element, and safetensors, whose names we use, as two, so this may change SHAPE. */
void wfs_spec_set_torch_shape(wfs_tensor_spec *spec, uint64_t shape[WFS_MAX_RANK]);

void wfs_builder_clear(wfs_builder *builder);
/* The number of the source that the file being read calls NAME, or WFS_ABSENT. */
uint32_t wfs_builder_companion(const wfs_builder *builder, wfs_slice name);

int wfs_builder_tensor(wfs_builder *builder, const wfs_tensor_spec *spec, wfs_error *error);
/* The same for one whose bytes are in source number SOURCE. */
int wfs_builder_tensor_in(wfs_builder *builder, uint32_t source, const wfs_tensor_spec *spec,
                          wfs_error *error);
/* The same for a tensor that DECODER makes, or a plain copy if that has no stages. */
int wfs_builder_decoded(wfs_builder *builder, wfs_tensor_spec spec, const wfs_decoder *decoder,
                        wfs_error *error);
/* Gives DECODER the STRIDES of SPEC, which stay inside its extent, if the limits allow. */
int wfs_builder_strides(wfs_builder *builder, const wfs_tensor_spec *spec, const uint64_t *strides,
                        wfs_decoder *decoder, wfs_error *error);
/* Puts the tensors from number FIRST on in the order of their data. */
void wfs_builder_sort(wfs_builder *builder, size_t first);
/* JSON is valid and free of control characters. The first value of a key stays. */
int wfs_builder_metadata(wfs_builder *builder, wfs_slice key, const char *json, wfs_error *error);
int wfs_builder_metadatum(wfs_builder *builder, wfs_metadatum datum, wfs_error *error);
/* NULL if there is none. */
wfs_metadatum *wfs_builder_find_metadatum(const wfs_builder *builder, wfs_slice key);
/* Leaves a gap, until wfs_builder_close_metadata, after which none may be added. */
void wfs_builder_remove_metadatum(wfs_builder *builder, wfs_metadatum *datum);
void wfs_builder_close_metadata(wfs_builder *builder);
/* Gives each tensor its file name and its place in the layout. LABEL names the checkpoint. */
int wfs_manifest_finish(wfs_manifest *manifest, const char *label, wfs_error *error);

/* Notes that the tensor NAME is not served. The reason completes "left out, since ". Those with one
 * reason are told together, by wfs_builder_tell_left_out at the latest. */
int wfs_builder_leave_out(wfs_builder *builder, wfs_slice name, wfs_error *error,
                          const char *reason, ...) __attribute__((format(printf, 4, 5)));
/* The same for a tensor that is served but is not all there, with WHAT before the names. */
int wfs_builder_fall_short(wfs_builder *builder, wfs_slice name, const char *what,
                           wfs_error *error);
int wfs_builder_tell_left_out(wfs_builder *builder, wfs_error *error);

/* Notes a message, unless it has been said already or very many have. */
void wfs_manifest_warn(wfs_manifest *manifest, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* The same about tensor data that is not served, which must not go unsaid for lack of memory. */
int wfs_manifest_omit(wfs_manifest *manifest, wfs_error *error, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A warning, an omission and a failure that begin with the path of the file being read. */
#define wfs_builder_warn(builder, format, ...)                                                     \
    wfs_manifest_warn((builder)->manifest, "%s: " format, wfs_source_path((builder)->source),      \
                      ##__VA_ARGS__)
#define wfs_builder_omit(builder, error, format, ...)                                              \
    wfs_manifest_omit((builder)->manifest, (error), "%s: " format,                                 \
                      wfs_source_path((builder)->source), ##__VA_ARGS__)
#define wfs_builder_fail(builder, error, format, ...)                                              \
    wfs_fail((error), EIO, "%s: " format, wfs_source_path((builder)->source), ##__VA_ARGS__)

#define wfs_builder_fail_tensor(builder, name, error, format, ...)                                 \
    wfs_builder_fail((builder), (error), "tensor %.*s: " format, WFS_SLICE_ARGS(name),             \
                     ##__VA_ARGS__)

/* The failure for a file that should have EXPECTED bytes but has fewer. */
int wfs_builder_truncated(const wfs_builder *builder, uint64_t expected, wfs_error *error);

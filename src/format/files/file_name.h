/* What a file's name says about it: a checkpoint, a numbered shard, an index, training state. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define WFS_MAX_SHARDS 100000

/* The file that describes a distributed checkpoint. */
#define WFS_DISTRIBUTED_HEAD ".metadata"
/* Of the files that hold its data. */
#define WFS_DISTRIBUTED_SUFFIX ".distcp"

/* The extension, with its dot, if NAME nominates a primary checkpoint; else NULL. */
const char *wfs_checkpoint_extension(const char *name);

typedef enum wfs_nomination {
    WFS_NOT_NOMINATED,
    WFS_NOMINATED_BY_CONTENT,
    WFS_NOMINATED_UNLESS_FOREIGN, /* by content, or as a failed download */
    WFS_NOMINATED_BY_NAME,
} wfs_nomination;

/* What NAME says for its being a secondary one. */
wfs_nomination wfs_secondary_nomination(const char *name);
/* The length of NAME without the extension of either kind. */
size_t wfs_stem_length(const char *name);
/* Whether it may be a checkpoint, an index or a derivation. */
bool wfs_is_candidate(const char *name);
/* Whether NAME alone makes it likely that the file holds weights. */
bool wfs_is_named_weights(const char *name);
/* Whether NAME in the real path DIRECTORY is one of Ollama's manifests. */
bool wfs_is_manifest(const char *directory, const char *name);

bool wfs_is_named_safetensors(const char *name);

/* Whether NAME is an index, and if so its checkpoint's name: "model.safetensors.index.fp16.json"
 * gives "model.fp16.safetensors". */
bool wfs_index_name(const char *name, char checkpoint[NAME_MAX + 1]);

/* The same for a derivation: "model.gguf.derive.json" gives "model.gguf". */
bool wfs_derivation_name(const char *name, char checkpoint[NAME_MAX + 1]);

/* The "-00001-of-00004" in a name. */
typedef struct wfs_numbering {
    size_t start;
    size_t length;
    int digits;
    uint32_t number;
    uint32_t total;
} wfs_numbering;

/* Whether NAME is a numbered shard, and if so its checkpoint's name. */
bool wfs_shard_name(const char *name, wfs_numbering *numbering, char checkpoint[NAME_MAX + 1]);

/* "shard-00002-model-00001-of-00004.safetensors": one rank's pieces of the tensors in that shard.
 */
typedef struct wfs_rank_file {
    uint32_t rank; /* from 1 */
    wfs_numbering numbering;
} wfs_rank_file;

/* What the checkpoint of all such files is called. */
#define WFS_JOINED_NAME "model.safetensors"
/* Whether NAME is of that kind. FILE may be NULL. */
bool wfs_rank_file_name(const char *name, wfs_rank_file *file);

/* Optimizer, scheduler or RNG state, or the arguments that trainers save beside a model. */
bool wfs_is_training_state(const char *name);

/* Of several secondary checkpoints, the one that stands for their directory. */
#define WFS_USUAL_SECONDARY "model.onnx"

#define WFS_PACKED_SUFFIX ".packed"
/* Whether NAME is that of a packed safetensors file, and the name that it stands for. */
bool wfs_packed_name(const char *name, char original[NAME_MAX + 1]);

/* "sha256-" and 64 hex digits. Stores from before 2024 have a colon. */
bool wfs_ollama_is_blob(const char *name);

/* Ollama's store: manifests/HOST/NAMESPACE/MODEL/TAG is JSON that names files of blobs/. */
#pragma once

#include "format/discover/index.h"

/* Whether the files in the real path DIRECTORY are manifests. */
bool wfs_ollama_has_manifests(const char *directory);
/* "sha256-" and 64 hex digits. Stores from before 2024 have a colon. */
bool wfs_ollama_is_blob(const char *name);
/* Takes the blobs that hold the model's weights as shards. A model that runs elsewhere has none. */
int wfs_ollama_read(wfs_index *index, wfs_source *manifest, wfs_error *error);

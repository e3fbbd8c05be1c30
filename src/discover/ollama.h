/* Ollama's store: manifests/HOST/NAMESPACE/MODEL/TAG is JSON that names files of blobs/. */
#pragma once

#include "format/files/index.h"

/* Takes the blobs that hold the model's weights as shards. A model that runs elsewhere has none. */
int wfs_ollama_read(wfs_index *index, wfs_source *manifest, wfs_error *error);

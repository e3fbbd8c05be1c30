#include "format/discover/ollama.h"

#include "format/discover/file_name.h"
#include "format/io/json_scan.h"

#define STORE "../../../../"
#define LAYER "application/vnd.ollama.image."
/* A model with a blob for each tensor has thousands of layers. */
#define MAX_MANIFEST (16 * WFS_MIB)

static int add_layer(wfs_index *index, const json_t *layer, const char *path, wfs_text *others,
                     wfs_error *error)
{
    const char *type = json_string_value(json_object_get(layer, "mediaType"));
    const char *digest = json_string_value(json_object_get(layer, "digest"));
    const char *kind =
        type && wfs_slice_starts(wfs_slice_of(type), LAYER) ? type + strlen(LAYER) : "";
    bool is_model = !strcmp(kind, "model") || !strcmp(kind, "tensor");
    if (!is_model && strcmp(kind, "projector") != 0 && strcmp(kind, "adapter") != 0)
        return 0;
    if (!digest || !wfs_ollama_is_blob(digest))
        return wfs_fail(error, EIO, "%s: the digest of its %s is no SHA-256", path, kind);
    WFS_AUTOFREE char *blob = wfs_format(STORE "blobs/sha256-%s", digest + strlen("sha256:"));
    if (!blob)
        return wfs_fail_memory(error);
    uint32_t ignored;
    if (is_model)
        return wfs_index_add_trusted(index, wfs_slice_of(blob), path, &ignored, error);
    wfs_text_printf(others, "%sits %s is a checkpoint of its own, %s", others->length ? "; " : "",
                    kind, blob + strlen(STORE));
    return 0;
}

int wfs_ollama_read(wfs_index *index, wfs_source *manifest, wfs_error *error)
{
    const char *path = wfs_source_path(manifest);
    WFS_AUTOPTR(json_t) root = NULL;
    WFS_TRY(wfs_json_file_load(manifest, "a manifest", MAX_MANIFEST, 0, &root, error));
    WFS_AUTO(wfs_text) others = {0};
    const json_t *layers = json_object_get(root, "layers");
    for (size_t i = 0; i < json_array_size(layers); i++)
        WFS_TRY(add_layer(index, json_array_get(layers, i), path, &others, error));
    if (others.failed ||
        (others.length && !(index->warning = wfs_pool_string(&index->pool, others.data))))
        return wfs_fail_memory(error);
    return 0;
}

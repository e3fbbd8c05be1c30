#include "discover/ollama.h"

#include "format/files/file_name.h"
#include "format/io/json_scan.h"

#define STORE "../../../../"
#define LAYER "application/vnd.ollama.image."
/* A model with a blob for each tensor has thousands of layers. */
#define MAX_MANIFEST (16 * WFS_MIB)

static bool is_text(const char *kind)
{
    static const char *const kinds[] = {"template", "prompt",   "system", "params",
                                        "license",  "messages", "json"};
    for (size_t i = 0; i < WFS_COUNT(kinds); i++)
        if (strcmp(kind, kinds[i]) == 0)
            return true;
    return false;
}

static int add_layer(wfs_index *index, const json_t *layer, const char *path, wfs_text *others,
                     wfs_error *error)
{
    const char *type = json_string_value(json_object_get(layer, "mediaType"));
    const char *digest = json_string_value(json_object_get(layer, "digest"));
    const char *kind = type ? type : "none";
    if (wfs_slice_starts(wfs_slice_of(kind), LAYER))
        kind += strlen(LAYER);
    if (is_text(kind))
        return 0;
    bool is_model = !strcmp(kind, "model") || !strcmp(kind, "tensor");
    bool is_known = is_model || !strcmp(kind, "projector") || !strcmp(kind, "adapter");
    bool has_blob = digest && wfs_ollama_is_blob(digest);
    if (is_known && !has_blob)
        return wfs_fail(error, EIO, "%s: the digest of its %s is no SHA-256", path, kind);
    WFS_AUTOFREE char *blob =
        wfs_format(STORE "blobs/sha256-%s", has_blob ? digest + strlen("sha256:") : "");
    if (!blob)
        return wfs_fail_memory(error);
    if (is_model)
        return wfs_index_add_own(index, wfs_slice_of(blob), path, error);
    wfs_text_puts(others, others->length ? "; " : "");
    if (is_known)
        wfs_text_printf(others, "its %s is a checkpoint of its own", kind);
    else
        wfs_text_printf(others, "its layer of the type %s is skipped, and may hold weights", kind);
    if (has_blob)
        wfs_text_printf(others, ", %s", blob + strlen(STORE));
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
    if (others.length && !others.failed && !index->shard_count)
        return wfs_fail(error, EIO, "%s: it has no layer that is a model; %s", path, others.data);
    if (others.failed ||
        (others.length && !(index->warning = wfs_pool_string(&index->pool, others.data))))
        return wfs_fail_memory(error);
    return 0;
}

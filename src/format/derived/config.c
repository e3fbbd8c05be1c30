#include "format/derived/config.h"

#include "base/path.h"
#include "format/discover/index.h"

#define MAX_CONFIG (16 * WFS_MIB)

void wfs_configs_clear(wfs_configs *configs)
{
    free(WFS_STEAL(configs->directory));
    json_decref(WFS_STEAL(configs->root));
    configs->found = NULL;
}

static bool may_read(const wfs_fileset *fileset, const wfs_source *source)
{
    for (size_t i = 0; fileset && i < fileset->file_count; i++)
        if (wfs_stamp_equal(&fileset->files[i].stamp, wfs_source_stamp(source)))
            return true;
    return !fileset;
}

/* MLX's key comes first, since only that has its exceptions for single layers. */
static json_t *find_section(json_t *root)
{
    json_t *found = json_object_get(root, "quantization");
    if (!json_is_object(found))
        found = json_object_get(root, "quantization_config");
    if (!json_is_object(found))
        found = json_object_get(json_object_get(root, "text_config"), "quantization_config");
    return json_is_object(found) ? found : NULL;
}

static int read_config(wfs_configs *configs, size_t which, wfs_error *error)
{
    WFS_AUTOFREE char *path = wfs_path_join(configs->directory, wfs_config_names[which]);
    if (!path)
        return wfs_fail_memory(error);
    WFS_AUTOPTR(wfs_source) source = wfs_source_find(path, NULL);
    if (!source || !may_read(configs->fileset, source))
        return 0;
    json_decref(WFS_STEAL(configs->root));
    WFS_TRY(wfs_json_file_load(source, "a configuration", MAX_CONFIG, 0, &configs->root, error));
    configs->found = which ? configs->root : find_section(configs->root);
    return 0;
}

int wfs_configs_find(wfs_configs *configs, const wfs_source *source, json_t **config,
                     wfs_error *error)
{
    WFS_AUTOFREE char *directory = wfs_path_parent(wfs_source_path(source));
    if (!directory)
        return wfs_fail_memory(error);
    if (!configs->directory || strcmp(configs->directory, directory) != 0) {
        wfs_configs_clear(configs);
        configs->directory = WFS_STEAL(directory);
        for (size_t i = 0; !configs->found && i < WFS_COUNT(wfs_config_names); i++) {
            int result = read_config(configs, i, error);
            if (result < 0) {
                wfs_configs_clear(configs);
                return result;
            }
        }
    }
    *config = configs->found;
    return 0;
}

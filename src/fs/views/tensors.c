/* tensors/: each tensor's bytes in its own dtype. */
#include "fs/views/view.h"

static uint64_t size(const wfs_content *content, const wfs_manifest_tensor *stored)
{
    return stored->info.size;
}

static int build(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    WFS_TRY(wfs_parsed_manifest(content->parsed, &manifest, error));
    return wfs_manifest_add_piece(manifest, content->number, 0,
                                  manifest->tensors[content->number].info.size, layout, error);
}

static const wfs_file_ops tensor = {build, size};

const wfs_view wfs_tensors_view = {
    .name = "tensors", .list = wfs_list_checkpoints, .tensor_ops = &tensor, .suffix = ""};

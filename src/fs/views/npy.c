/* npy/: each tensor's values as NumPy can read them. */
#include "format/numpy/npy.h"
#include "fs/views/view.h"

static uint64_t size(const wfs_content *content, const wfs_manifest_tensor *stored)
{
    return wfs_npy_size(stored);
}

static int build(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    WFS_TRY(wfs_parsed_manifest(content->parsed, &manifest, error));
    return wfs_npy_layout(manifest, &manifest->tensors[content->number], layout, error);
}

static const wfs_file_ops array = {build, size};

const wfs_view wfs_npy_view = {.name = "npy",
                               .list = wfs_list_checkpoints,
                               .tensor_ops = &array,
                               .suffix = ".npy",
                               .shows = wfs_npy_serves_tensor};

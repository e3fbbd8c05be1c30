/* npy/: each tensor's values as NumPy can read them. */
#include "format/npy.h"
#include "fs/view.h"

static uint64_t size(const wfs_content *content)
{
    return wfs_npy_size(wfs_content_item(content));
}

static int build(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    return wfs_npy_layout(content->slot->model, wfs_content_item(content), layout, error);
}

static const wfs_maker array = {build, size};

const wfs_view wfs_npy_view = {.name = "npy",
                               .list = wfs_list_checkpoints,
                               .tensor_maker = &array,
                               .suffix = ".npy",
                               .shows = wfs_npy_serves_item};

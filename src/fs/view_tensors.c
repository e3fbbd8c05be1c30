/* tensors/: each tensor's bytes in its own dtype. */
#include "fs/view.h"

static uint64_t size(const wfs_content *content)
{
    return wfs_content_item(content)->tensor.size;
}

static int build(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    return wfs_model_add_piece(content->slot->model, content->item, 0, size(content), layout,
                               error);
}

static const wfs_maker tensor = {build, size};

const wfs_view wfs_tensors_view = {
    .name = "tensors", .list = wfs_list_checkpoints, .tensor_maker = &tensor, .suffix = ""};

/* tensors/: each tensor's bytes in its own dtype. */
#include "fs/view.h"

static uint64_t size(const wfs_content *content, const wfs_item *item)
{
    return item->tensor.size;
}

static int build(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTOPTR(wfs_model) model = NULL;
    WFS_TRY(wfs_slot_model(content->slot, &model, error));
    return wfs_model_add_piece(model, content->item, 0, model->items[content->item].tensor.size,
                               layout, error);
}

static const wfs_maker tensor = {build, size};

const wfs_view wfs_tensors_view = {
    .name = "tensors", .list = wfs_list_checkpoints, .tensor_maker = &tensor, .suffix = ""};

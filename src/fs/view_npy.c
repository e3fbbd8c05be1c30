/* npy/: each tensor's values as NumPy can read them. */
#include "format/npy.h"
#include "fs/view.h"

static uint64_t size(const wfs_content *content, const wfs_item *item)
{
    return wfs_npy_size(item);
}

static int build(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTOPTR(wfs_model) model = NULL;
    WFS_TRY(wfs_slot_model(content->slot, &model, error));
    return wfs_npy_layout(model, &model->items[content->item], layout, error);
}

static const wfs_maker array = {build, size};

const wfs_view wfs_npy_view = {.name = "npy",
                               .list = wfs_list_checkpoints,
                               .tensor_maker = &array,
                               .suffix = ".npy",
                               .shows = wfs_npy_serves_item};

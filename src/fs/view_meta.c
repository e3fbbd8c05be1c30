/* meta/: what each checkpoint holds, or why it cannot be read. */
#include "format/describe.h"
#include "fs/view.h"

void wfs_slot_describe(wfs_slot *slot, wfs_text *out)
{
    WFS_AUTOPTR(wfs_model) model = NULL;
    wfs_error problem;
    bool readable = wfs_slot_model(slot, &model, &problem) == 0;
    out->failed |= !readable && !slot->failure;
    wfs_describe_json(out, slot->candidate, model, readable ? NULL : problem.message);
}

static int build(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    wfs_slot_describe(content->slot, &json);
    if (json.failed)
        return wfs_fail_memory(error);
    wfs_layout_set_header(layout, WFS_STEAL(json.data), json.length);
    return 0;
}

static const wfs_maker document = {build};

static int list(const wfs_shelf *shelf, wfs_entries *entries, wfs_error *error)
{
    for (size_t i = 0; i < shelf->catalog->count; i++)
        WFS_TRY(wfs_entries_add(entries, shelf->catalog->candidates[i]->name, ".json",
                                (wfs_content){&document, shelf->slots[i]}, error));
    return 0;
}

const wfs_view wfs_meta_view = {.name = "meta", .list = list};

/* weightfsctl ls: a checkpoint's tensors. */
#include <string.h>

#include "base/size.h"
#include "ctl/command.h"
#include "ctl/commands/tree.h"
#include "ctl/output.h"

/* Wide enough for [128256,4096]; a longer shape pushes its name to the right. */
#define SHAPE_WIDTH 18

static void add_tensor(wfs_text *out, const wfs_tensor *tensor)
{
    size_t start = out->length;
    wfs_text_safe(out, tensor->dtype);
    wfs_text_printf(out, "%*s %10s  ", (int)wfs_sub_sat(strlen("F8_E4M3"), out->length - start), "",
                    WFS_SIZE(tensor->size));
    start = out->length;
    wfs_text_shape(out, tensor->shape, tensor->rank);
    wfs_text_printf(out, "%*s ", (int)wfs_sub_sat(SHAPE_WIDTH, out->length - start), "");
    wfs_text_printable(out, tensor->name, tensor->name_length);
    wfs_text_puts(out, "\n");
}

static void add_table(wfs_text *out, const wfs_checkpoint *checkpoint, bool as_tree)
{
    size_t count = wfs_checkpoint_count(checkpoint);
    uint64_t size = 0;
    if (as_tree)
        wfs_tree_text(out, checkpoint, false);
    for (size_t i = 0; i < count; i++) {
        if (!as_tree)
            add_tensor(out, wfs_checkpoint_tensor(checkpoint, i));
        size += wfs_checkpoint_tensor(checkpoint, i)->size;
    }
    wfs_text_printf(out, "%zu tensor%s, %s\n", count, count == 1 ? "" : "s", WFS_SIZE(size));
}

static int list(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_AUTOPTR(wfs_checkpoint) checkpoint =
        wfs_checkpoint_open(arguments->engine, arguments->paths[0], error);
    if (!checkpoint)
        return wfs_fail_with(error, error);
    WFS_AUTO(wfs_text) out = {0};
    if (arguments->json && arguments->tree) {
        wfs_print_omissions(checkpoint);
        wfs_tree_text(&out, checkpoint, true);
    } else if (arguments->json) {
        WFS_AUTOFREE char *json = wfs_checkpoint_json(checkpoint, error);
        if (!json)
            return wfs_fail_with(error, error);
        wfs_text_puts(&out, json);
    } else {
        wfs_print_omissions(checkpoint);
        add_table(&out, checkpoint, arguments->tree);
    }
    return wfs_print(&out, error);
}

const wfs_command wfs_command_ls = {
    .name = "ls",
    .words = "PATH",
    .least = 1,
    .most = 1,
    .expects = "one path",
    .summary = "list a checkpoint's tensors",
    .options =
        {
            {"tree", "as a tree, with repeated layers folded"},
            {"json", "print JSON"},
        },
    .example = "ls --tree hf://Qwen/Qwen2.5-0.5B",
    .run = list,
};

/* weightfsctl ls: a checkpoint's tensors, or a directory's checkpoints. */
#include <string.h>

#include "base/size.h"
#include "ctl/command.h"
#include "ctl/output.h"
#include "ctl/show/models.h"
#include "ctl/show/tree.h"
#include "source/stores/hub/home.h"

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

static int list_tensors(const wfs_arguments *arguments, wfs_checkpoint *checkpoint,
                        wfs_error *error)
{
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

/* With fewer than LEAST checkpoints, fails with ERROR as it is. */
static int list_models(const wfs_arguments *arguments, const char *path, size_t least,
                       wfs_error *error)
{
    WFS_AUTO(wfs_model_list) list = {0};
    WFS_TRY(wfs_model_list_make(&list, arguments, path, error));
    if (list.count < least)
        return wfs_fail_with(error, error);
    WFS_TRY(wfs_print(&list.text, error));
    return list.damaged ? WFS_EXIT_FAULT : WFS_EXIT_FINE;
}

static bool is_same_directory(const char *a, const char *b)
{
    struct stat first;
    struct stat second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static int list(const wfs_arguments *arguments, wfs_error *error)
{
    if (arguments->all && arguments->tree)
        return wfs_wrong_usage(&wfs_command_ls, "ls takes one of --all and --tree");
    WFS_AUTOFREE char *cache = wfs_hub_cache_path();
    if (!cache)
        return wfs_fail_memory(error);
    const char *path = arguments->paths[0] ? arguments->paths[0] : cache;
    /* The cache stands for no one model, however few it has, and is never too large to search. */
    if (arguments->all || (!arguments->tree && is_same_directory(path, cache)))
        return list_models(arguments, path, 0, error);
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = wfs_checkpoint_open(arguments->engine, path, error);
    if (checkpoint)
        return list_tensors(arguments, checkpoint, error);
    if (error->code == EINVAL && !arguments->tree)
        return list_models(arguments, path, 2, error);
    return wfs_fail_with(error, error);
}

const wfs_command wfs_command_ls = {
    .name = "ls",
    .words = "PATH",
    .least = 1,
    .most = 1,
    .expects = "one path",
    .summary = "list a checkpoint's tensors, or the models in a directory that has several",
    .options =
        {
            {"tree", "as a tree, with repeated layers folded"},
            {"all", "every checkpoint below PATH; without one, in the Hugging Face cache"},
            {"json", "print JSON"},
        },
    .example = "ls --tree hf://Qwen/Qwen2.5-0.5B",
    .run = list,
};

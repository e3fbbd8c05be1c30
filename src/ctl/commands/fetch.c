/* weightfsctl fetch: brings a model into a local directory, and prints that. */
#include "ctl/command.h"
#include "ctl/output.h"

static int fetch(const char *url, char **directory, wfs_error *error)
{
    WFS_AUTO(wfs_bar) bar = {0};
    return wfs_fetch(url, 0, wfs_bar_draw, &bar, directory, NULL, error);
}

static int fetch_model(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_AUTOFREE char *directory = NULL;
    WFS_TRY(fetch(arguments->paths[0], &directory, error));
    WFS_AUTO(wfs_text) out = {0};
    if (arguments->json) {
        wfs_json json = {&out};
        wfs_json_object(&json, NULL);
        wfs_json_string(&json, "directory", directory);
        wfs_json_finish(&json);
    } else {
        wfs_text_safe(&out, directory);
        wfs_text_puts(&out, "\n");
    }
    return wfs_print(&out, error);
}

const wfs_command wfs_command_fetch = {
    .name = "fetch",
    .words = "URL",
    .least = 1,
    .most = 1,
    .expects = "one URL",
    .summary = "bring a model into a local directory, and print that",
    .options =
        {
            {"json", "print JSON"},
        },
    .example = "fetch hf://Qwen/Qwen2.5-0.5B",
    .run = fetch_model,
};

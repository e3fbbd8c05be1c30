/* weightfsctl load: makes a checkpoint resident, and keeps it. */
#include "base/clock.h"
#include "base/json.h"
#include "ctl/command.h"
#include "ctl/output.h"

static int load(const wfs_arguments *arguments, wfs_error *error)
{
    const char *device = arguments->device ? arguments->device : WFS_DEFAULT_DEVICE;
    double start = wfs_now();
    WFS_AUTOPTR(wfs_checkpoint) checkpoint =
        wfs_checkpoint_open(arguments->engine, arguments->paths[0], error);
    if (!checkpoint)
        return wfs_fail_with(error, error);
    wfs_print_omissions(checkpoint);
    wfs_bar bar = {0};
    int result = wfs_keep(checkpoint, device, wfs_bar_draw, &bar, error);
    wfs_bar_clear(&bar);
    WFS_TRY(result);

    double seconds = wfs_now() - start;
    uint64_t size = wfs_checkpoint_layout_size(checkpoint);
    WFS_AUTO(wfs_text) out = {0};
    if (arguments->json) {
        wfs_json json = {&out};
        wfs_json_object(&json, NULL);
        wfs_json_string(&json, "path", checkpoint->location.path);
        wfs_json_string(&json, "device", device);
        wfs_json_number(&json, "size", size);
        wfs_json_rounded(&json, "seconds", seconds, 6);
        wfs_json_finish(&json);
    } else {
        wfs_text_safe(&out, checkpoint->location.path);
        wfs_text_printf(&out, ": %s resident on %s after %.2f s\n", WFS_SIZE(size), device,
                        seconds);
    }
    return wfs_print(&out, error);
}

const wfs_command wfs_command_load = {
    .name = "load",
    .words = "PATH",
    .least = 1,
    .most = 1,
    .expects = "one path",
    .summary = "make a checkpoint resident, and keep it until it is evicted",
    .options =
        {
            {"device", "cpu or cuda:N (default cuda:0)"},
            {"json", "print JSON"},
        },
    .example = "load --device cuda:1 models/llama",
    .run = load,
};

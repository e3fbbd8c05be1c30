/* weightfsctl evict: drops resident copies. */
#include "base/json.h"
#include "ctl/command.h"
#include "ctl/output.h"

static int evict(const wfs_arguments *arguments, wfs_error *error)
{
    uint64_t freed;
    WFS_TRY(wfs_evict(arguments->paths[0], arguments->device, arguments->all ? WFS_EVICT_ALL : 0,
                      &freed, error));
    WFS_AUTO(wfs_text) out = {0};
    if (arguments->json) {
        wfs_json json = {&out};
        wfs_json_object(&json, NULL);
        wfs_json_number(&json, "freed", freed);
        wfs_json_finish(&json);
    } else if (freed) {
        wfs_text_printf(&out, "freed %s\n", WFS_SIZE(freed));
    } else {
        wfs_text_puts(&out, "nothing to evict\n");
    }
    return wfs_print(&out, error);
}

const wfs_command wfs_command_evict = {
    .name = "evict",
    .words = "PATH",
    .least = 1,
    .most = 1,
    .expects = "one path",
    .summary = "drop a checkpoint's resident copies",
    .options =
        {
            {"device", "cpu or cuda:N (default: every device)"},
            {"all", "every copy that no process holds; PATH may be left out"},
            {"json", "print JSON"},
        },
    .example = "evict --all --device cuda:1",
    .run = evict,
};

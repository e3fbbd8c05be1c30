/* weightfsctl evict: drops resident copies. */
#include "base/json.h"
#include "ctl/command.h"
#include "ctl/output.h"

int wfs_command_evict(const wfs_arguments *arguments, wfs_error *error)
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

#include "ctl/numeric/input.h"

#include "ctl/output.h"
#include "format/derived/dequantize.h"

void wfs_input_clear(wfs_input *input)
{
    wfs_manifest_unref(input->shown);
    wfs_checkpoint_close(input->checkpoint);
}

int wfs_input_open(wfs_input *input, const wfs_arguments *arguments, size_t which, wfs_error *error)
{
    WFS_TRY(wfs_open_readable(arguments, which, &input->checkpoint, &input->stored, error));
    const char *path = input->checkpoint->location.path;
    if (!input->stored->tensor_count) {
        wfs_print_omissions(input->checkpoint);
        return wfs_fail(error, ENOENT, "%s: it has no tensors", path);
    }
    input->shown = wfs_manifest_scaled(input->stored, path, arguments->raw, error);
    return input->shown ? 0 : wfs_fail_with(error, error);
}

static void warn(char *const *messages, size_t count, wfs_json *json)
{
    for (size_t i = 0; i < count; i++) {
        if (json)
            wfs_json_string(json, NULL, messages[i]);
        else
            fprintf(stderr, "weightfsctl: warning: %s\n", messages[i]);
    }
}

void wfs_input_warn(const wfs_input *input, wfs_json *json)
{
    warn(input->stored->omissions, input->stored->omission_count, json);
    warn(input->shown->warnings, input->shown->warning_count, json);
}

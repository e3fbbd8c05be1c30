#include "ctl/subject.h"

#include "ctl/output.h"
#include "format/derived/dequantize.h"

void wfs_subject_clear(wfs_subject *subject)
{
    wfs_manifest_unref(subject->shown);
    wfs_checkpoint_close(subject->checkpoint);
}

int wfs_subject_open(wfs_subject *subject, const wfs_arguments *arguments, size_t which,
                     wfs_error *error)
{
    WFS_TRY(wfs_open_readable(arguments, which, &subject->checkpoint, &subject->stored, error));
    const char *path = subject->checkpoint->location.path;
    if (!subject->stored->tensor_count) {
        wfs_print_omissions(subject->checkpoint);
        return wfs_fail(error, ENOENT, "%s: it has no tensors", path);
    }
    subject->shown = wfs_manifest_scaled(subject->stored, path, arguments->raw, error);
    return subject->shown ? 0 : wfs_fail_with(error, error);
}

static void warn(char *const *messages, size_t count, wfs_text *json)
{
    for (size_t i = 0; i < count; i++) {
        if (!json) {
            fprintf(stderr, "weightfsctl: warning: %s\n", messages[i]);
            continue;
        }
        wfs_text_puts(json, json->length && json->data[json->length - 1] == '[' ? "" : ", ");
        wfs_text_json_string(json, messages[i]);
    }
}

void wfs_subject_warn(const wfs_subject *subject, wfs_text *json)
{
    warn(subject->stored->omissions, subject->stored->omission_count, json);
    warn(subject->shown->warnings, subject->shown->warning_count, json);
}

#include "ctl/subject.h"

#include "format/derived/dequantize.h"

void wfs_subject_clear(wfs_subject *subject)
{
    wfs_manifest_unref(subject->scaled);
    wfs_checkpoint_close(subject->checkpoint);
}

int wfs_subject_open(wfs_subject *subject, const wfs_arguments *arguments, size_t which,
                     wfs_error *error)
{
    WFS_TRY(wfs_open_readable(arguments, which, &subject->checkpoint, &subject->stored, error));
    if (!arguments->raw && !(subject->scaled = wfs_manifest_scaled(
                                 subject->stored, subject->checkpoint->location.path, error)))
        return wfs_fail_with(error, error);
    subject->shown = subject->scaled ? subject->scaled : subject->stored;
    return 0;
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
    if (subject->scaled)
        warn(subject->scaled->warnings, subject->scaled->warning_count, json);
}

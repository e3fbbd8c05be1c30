/* weightfsctl check: reads every byte of every checkpoint at or below a path. */
#include <string.h>

#include "base/size.h"
#include "ctl/command.h"
#include "ctl/finite.h"
#include "ctl/output.h"

/* What is read at a time: large enough to stream from a disk, small enough for any machine. */
#define WINDOW (64 * WFS_MIB)

typedef struct checking {
    const wfs_arguments *arguments;
    char *window;
    wfs_text out;
    size_t count;
    size_t faults;
} checking;

/* What was learnt about one checkpoint. */
typedef struct finding {
    size_t tensors;
    uint64_t size;
    json_t *warnings;
    wfs_survey survey;
    const char *problem; /* borrowed; NULL if all is well */
} finding;

static void checking_clear(checking *self)
{
    free(self->window);
    wfs_text_clear(&self->out);
}

static void finding_clear(finding *self)
{
    json_decref(self->warnings);
    wfs_survey_clear(&self->survey);
}

/* Only this member is parsed: a tree of the whole document would be ten times its size. */
static int read_warnings(wfs_checkpoint *checkpoint, finding *found, wfs_error *error)
{
    static const char key[] = "\n  \"warnings\": ";
    WFS_AUTOFREE char *json = wfs_checkpoint_json(checkpoint, error);
    if (!json)
        return wfs_fail_with(error, error);
    const char *member = strstr(json, key);
    if (member)
        found->warnings = json_loads(member + strlen(key), JSON_DISABLE_EOF_CHECK, NULL);
    if (!found->warnings)
        return wfs_fail(error, EPROTO, "%s: its warnings cannot be read",
                        checkpoint->location.path);
    return 0;
}

static int read_bytes(const checking *self, wfs_checkpoint *checkpoint, wfs_error *error)
{
    WFS_AUTO(wfs_bar) bar = {0};
    uint64_t size = wfs_checkpoint_layout_size(checkpoint);
    for (uint64_t at = 0; at < size; at += WINDOW) {
        wfs_piece piece = {WFS_LAYOUT, at, wfs_min(WINDOW, size - at), self->window};
        wfs_bar_draw(&bar, at, size);
        WFS_TRY(wfs_copy_to_host(checkpoint, &piece, 1, NULL, NULL, error));
    }
    return 0;
}

static int read_values(wfs_checkpoint *checkpoint, wfs_survey *survey, wfs_error *error)
{
    const wfs_manifest *manifest = wfs_checkpoint_readable(checkpoint, error);
    if (!manifest)
        return wfs_fail_with(error, error);
    WFS_TRY(wfs_survey_values(survey, manifest, error));
    if (survey->count)
        return wfs_fail(error, EDOM, "%s: NaN or infinity in %zu tensor%s",
                        checkpoint->location.path, survey->count, survey->count == 1 ? "" : "s");
    return 0;
}

static int examine(const checking *self, wfs_location *location, finding *found, wfs_error *error)
{
    WFS_AUTOPTR(wfs_checkpoint) checkpoint =
        wfs_checkpoint_at(self->arguments->engine, location, error);
    if (!checkpoint)
        return wfs_fail_with(error, error);
    found->tensors = wfs_checkpoint_count(checkpoint);
    for (size_t i = 0; i < found->tensors; i++)
        found->size += wfs_checkpoint_tensor(checkpoint, i)->size;
    WFS_TRY(read_warnings(checkpoint, found, error));
    return self->arguments->values ? read_values(checkpoint, &found->survey, error)
                                   : read_bytes(self, checkpoint, error);
}

static void add_json(wfs_text *out, const char *path, const finding *found)
{
    wfs_text_puts(out, "\n  {\"path\": ");
    wfs_text_json_string(out, path);
    wfs_text_printf(out, ", \"tensors\": %zu, \"size\": %ju, \"warnings\": [", found->tensors,
                    (uintmax_t)found->size);
    for (size_t i = 0; i < json_array_size(found->warnings); i++) {
        wfs_text_puts(out, i ? ", " : "");
        wfs_text_json_string(out, json_string_value(json_array_get(found->warnings, i)));
    }
    wfs_text_puts(out, "], \"error\": ");
    wfs_text_json_string(out, found->problem);
    if (found->survey.manifest)
        wfs_survey_json(out, &found->survey);
    wfs_text_puts(out, "}");
}

static void add_line(wfs_text *out, const char *label, const char *message)
{
    wfs_text_puts(out, label);
    wfs_text_safe(out, message);
    wfs_text_puts(out, "\n");
}

static void add_text(wfs_text *out, const char *path, const finding *found)
{
    wfs_text_safe(out, path);
    if (found->problem)
        add_line(out, ": FAILED\n  error: ", found->problem);
    else
        wfs_text_printf(out, ": ok, %zu tensor%s, %s\n", found->tensors,
                        found->tensors == 1 ? "" : "s", WFS_SIZE(found->size));
    wfs_survey_text(out, &found->survey);
    for (size_t i = 0; i < json_array_size(found->warnings); i++)
        add_line(out, "  warning: ", json_string_value(json_array_get(found->warnings, i)));
}

static void visit(void *context, const char *path, wfs_location *location, const wfs_error *problem)
{
    checking *self = context;
    WFS_AUTO(finding) found = {.problem = problem ? problem->message : NULL};
    wfs_error error;
    if (location && examine(self, location, &found, &error) < 0)
        found.problem = error.message;
    if (self->arguments->json) {
        wfs_text_puts(&self->out, self->count ? "," : "{\"checkpoints\": [");
        add_json(&self->out, path, &found);
    } else {
        add_text(&self->out, path, &found);
    }
    self->count++;
    self->faults += found.problem != NULL;
    /* What cannot be written stays in the buffer, so the last write reports it. */
    wfs_print(&self->out, NULL);
}

int wfs_command_check(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_AUTO(checking) self = {arguments, malloc(WINDOW)};
    if (!self.window)
        return wfs_fail_memory(error);
    wfs_location_walk(arguments->paths[0], visit, &self);
    if (!self.count)
        return wfs_fail(error, ENOENT, "%s: it holds no checkpoint", arguments->paths[0]);
    if (arguments->json)
        wfs_text_puts(&self.out, "\n]}\n");
    WFS_TRY(wfs_print(&self.out, error));
    return self.faults ? WFS_EXIT_FAULT : WFS_EXIT_FINE;
}

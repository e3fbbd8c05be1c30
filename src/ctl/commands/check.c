/* weightfsctl check: reads every byte of every checkpoint at or below a path. */
#include <string.h>

#include "base/path.h"
#include "base/size.h"
#include "ctl/ahead.h"
#include "ctl/command.h"
#include "ctl/commands/hashes.h"
#include "ctl/numeric/finite.h"
#include "ctl/output.h"
#include "format/files/unread.h"
#include "format/unfinished.h"

/* What is read at a time: large enough to stream from a disk, small enough for any machine. */
#define WINDOW (64 * WFS_MIB)

typedef struct list {
    wfs_text text;
    wfs_json json;
    size_t count;
} list;

typedef struct checking {
    const wfs_arguments *arguments;
    char *window;
    wfs_text out;
    size_t count;
    size_t faults;
    wfs_hashes hashes;
    size_t hashed;
    const char *directory; /* that is being looked through */
    /* For --json: the document, and two arrays that join it at the end. */
    wfs_json json;
    list unread;
    list files;
} checking;

/* What was learnt about one checkpoint. */
typedef struct finding {
    size_t tensors;
    uint64_t size;
    json_t *warnings;
    json_t *files;
    json_t *format;
    size_t hashed; /* of those */
    wfs_survey survey;
    const char *problem; /* borrowed; NULL if all is well */
} finding;

static void checking_clear(checking *self)
{
    free(self->window);
    wfs_text_clear(&self->out);
    wfs_hashes_clear(&self->hashes);
    wfs_text_clear(&self->unread.text);
    wfs_text_clear(&self->files.text);
}

static void finding_clear(finding *self)
{
    json_decref(self->warnings);
    json_decref(self->files);
    json_decref(self->format);
    wfs_survey_clear(&self->survey);
}

static int read_description(wfs_checkpoint *checkpoint, finding *found, wfs_error *error)
{
    WFS_AUTOFREE char *json = wfs_checkpoint_json(checkpoint, error);
    if (!json)
        return wfs_fail_with(error, error);
    found->warnings = wfs_described(json, "warnings");
    found->files = wfs_described(json, "files");
    found->format = wfs_described(json, "format");
    if (!found->warnings || !found->files || !json_is_string(found->format))
        return wfs_fail(error, EPROTO, "%s: its description cannot be read",
                        checkpoint->location.path);
    return 0;
}

static int check_hashes(checking *self, wfs_store *store, finding *found, wfs_error *error)
{
    for (size_t i = 0; i < json_array_size(found->files); i++) {
        wfs_hashed hashed;
        int result =
            wfs_hashes_check(&self->hashes, store,
                             json_string_value(json_array_get(found->files, i)), &hashed, error);
        found->hashed += hashed != WFS_HAS_NO_HASH;
        self->hashed += hashed != WFS_HAS_NO_HASH;
        WFS_TRY(result);
    }
    return 0;
}

/* Takes over MESSAGE, which is NULL if memory ran out. */
static int add_warning(finding *found, char *message, wfs_error *error)
{
    int result = json_array_append_new(found->warnings, json_string_nocheck(message));
    free(message);
    return result < 0 ? wfs_fail_memory(error) : 0;
}

static int report_holes(finding *found, wfs_error *error)
{
    for (size_t i = 0; i < json_array_size(found->files); i++) {
        const char *path = json_string_value(json_array_get(found->files, i));
        wfs_holes holes = wfs_holes_of(path);
        if (!holes.size)
            continue;
        char *message = wfs_format("%s: %s of it are holes, the first at byte %ju, which read as "
                                   "zeros; it is an unfinished download unless they are meant to",
                                   path, WFS_SIZE(holes.size), (uintmax_t)holes.first);
        WFS_TRY(add_warning(found, message, error));
    }
    return 0;
}

static bool may_have_crcs(const finding *found)
{
    const char *format = json_string_value(found->format);
    return strcmp(format, wfs_safetensors_reader.format) != 0 &&
           strcmp(format, wfs_gguf_reader.format) != 0 &&
           strcmp(format, wfs_onnx_reader.format) != 0;
}

/* A mount serves no zip's directory with the tensors, so there the source's own files are read. */
static int check_crcs(const wfs_checkpoint *checkpoint, finding *found, wfs_error *error)
{
    const wfs_location *location = &checkpoint->location;
    if (location->fileset)
        return wfs_fileset_verify(location->fileset, error);
    const char *first = json_string_value(json_array_get(found->files, 0));
    WFS_AUTO(wfs_spot) source = {0};
    if (first && wfs_spot_look(&source, NULL, first, error) == 0 && source.fileset &&
        source.fileset->version == location->info.header.version)
        return wfs_fileset_verify(source.fileset, error);
    return add_warning(
        found,
        wfs_format("%s: its source is out of reach, so no zip's CRCs are compared", location->path),
        error);
}

static int read_bytes(const checking *self, wfs_checkpoint *checkpoint, wfs_error *error)
{
    WFS_AUTO(wfs_bar) bar = {0};
    uint64_t size = wfs_checkpoint_layout_size(checkpoint);
    WFS_AUTO(wfs_layout) ahead = {0};
    const wfs_manifest *manifest = checkpoint->manifest;
    for (size_t i = 0; i < manifest->tensor_count; i++)
        WFS_TRY(wfs_ahead_add(&ahead, manifest, &manifest->tensors[i], 0,
                              manifest->tensors[i].info.size, error));
    WFS_TRY(wfs_ahead_start(&ahead, error));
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

static int examine(checking *self, wfs_location *location, finding *found, wfs_error *error)
{
    WFS_AUTOPTR(wfs_checkpoint) checkpoint =
        wfs_checkpoint_at(self->arguments->engine, location, error);
    if (!checkpoint)
        return wfs_fail_with(error, error);
    found->tensors = wfs_checkpoint_count(checkpoint);
    for (size_t i = 0; i < found->tensors; i++)
        found->size += wfs_checkpoint_tensor(checkpoint, i)->size;
    WFS_TRY(read_description(checkpoint, found, error));
    const wfs_fileset *fileset = checkpoint->location.fileset;
    wfs_store *store = fileset ? fileset->store : NULL;
    if (!store)
        WFS_TRY(report_holes(found, error));
    if (self->arguments->hashes)
        WFS_TRY(check_hashes(self, store, found, error));
    if (may_have_crcs(found))
        WFS_TRY(check_crcs(checkpoint, found, error));
    return self->arguments->values ? read_values(checkpoint, &found->survey, error)
                                   : read_bytes(self, checkpoint, error);
}

static void start_json(checking *self)
{
    self->json.out = &self->out;
    wfs_json_object(&self->json, NULL);
    wfs_json_array(&self->json, "checkpoints");
    wfs_json_use_lines(&self->json);
}

static void add_json(wfs_json *json, const char *path, const finding *found, bool with_hashes)
{
    wfs_json_object(json, NULL);
    wfs_json_string(json, "path", path);
    wfs_json_number(json, "tensors", found->tensors);
    wfs_json_number(json, "size", found->size);
    wfs_json_array(json, "warnings");
    for (size_t i = 0; i < json_array_size(found->warnings); i++)
        wfs_json_string(json, NULL, json_string_value(json_array_get(found->warnings, i)));
    wfs_json_end(json);
    wfs_json_string(json, "error", found->problem);
    if (with_hashes)
        wfs_json_number(json, "hashed", found->hashed);
    if (found->survey.manifest)
        wfs_survey_describe(json, &found->survey);
    wfs_json_end(json);
}

static void add_line(wfs_text *out, const char *label, const char *message)
{
    wfs_text_puts(out, label);
    wfs_text_safe(out, message);
    wfs_text_puts(out, "\n");
}

static void add_text(wfs_text *out, const char *path, const finding *found, bool with_hashes)
{
    const char *hashes = "";
    if (with_hashes)
        hashes = found->hashed ? ", SHA-256 as named" : ", no SHA-256 to compare with";
    wfs_text_safe(out, path);
    if (found->problem)
        add_line(out, ": FAILED\n  error: ", found->problem);
    else
        wfs_text_printf(out, ": ok, %zu tensor%s, %s%s\n", found->tensors,
                        found->tensors == 1 ? "" : "s", WFS_SIZE(found->size), hashes);
    wfs_survey_text(out, &found->survey);
    for (size_t i = 0; i < json_array_size(found->warnings); i++)
        add_line(out, "  warning: ", json_string_value(json_array_get(found->warnings, i)));
}

static void visit(void *context, const char *path, wfs_location *location, const wfs_error *problem)
{
    checking *self = context;
    WFS_AUTO(finding) found = {.problem = problem ? problem->message : NULL};
    wfs_error error;
    if (path == self->arguments->paths[0])
        path = self->arguments->shown;
    if (location && examine(self, location, &found, &error) < 0)
        found.problem = error.message;
    if (self->arguments->json) {
        if (!self->count)
            start_json(self);
        add_json(&self->json, path, &found, self->arguments->hashes);
    } else {
        add_text(&self->out, path, &found, self->arguments->hashes);
    }
    self->count++;
    self->faults += found.problem != NULL;
    /* What cannot be written stays in the buffer, so the last write reports it. */
    wfs_print(&self->out, NULL);
}

static void start_list(list *self)
{
    self->json.out = &self->text;
    wfs_json_array(&self->json, NULL);
    wfs_json_use_lines(&self->json);
}

static void add_pair(list *self, const char *path, const char *key, const char *value)
{
    wfs_json_object(&self->json, NULL);
    wfs_json_string(&self->json, "path", path);
    wfs_json_string(&self->json, key, value);
    wfs_json_end(&self->json);
    self->count++;
}

static void mention_unread(void *context, const char *name, const char *message)
{
    checking *self = context;
    WFS_AUTOFREE char *path = wfs_path_join(self->directory, name);
    self->out.failed |= !path;
    add_pair(&self->unread, path, "reason", message);
    if (self->arguments->json)
        return;
    wfs_text_safe(&self->out, path);
    add_line(&self->out, ": not read: ", message);
}

/* A tokenizer or a template is a blob too. */
static void hash_other_file(checking *self, wfs_store *store, const char *name)
{
    wfs_error error;
    wfs_hashed hashed;
    WFS_AUTOFREE char *path = wfs_path_join(self->directory, name);
    self->out.failed |= !path;
    bool is_bad = path && wfs_hashes_check(&self->hashes, store, path, &hashed, &error) < 0;
    if (!path || hashed != WFS_HASHED_NOW)
        return;
    self->hashed++;
    self->faults += is_bad;
    add_pair(&self->files, path, "error", is_bad ? error.message : NULL);
    if (self->arguments->json)
        return;
    wfs_text_safe(&self->out, path);
    add_line(&self->out, is_bad ? ": FAILED\n  error: " : ": ok, SHA-256 as named",
             is_bad ? error.message : "");
}

static void visit_directory(void *context, wfs_store *store, const char *path)
{
    checking *self = context;
    WFS_AUTO(wfs_text) names = {0};
    self->directory = path;
    wfs_unread_list(store, path, !self->count, mention_unread, self);
    if (self->arguments->hashes && wfs_store_list(store, path, &names, NULL) == 0)
        for (size_t at = 0; at < names.length; at += strlen(names.data + at) + 1)
            hash_other_file(self, store, names.data + at);
    wfs_print(&self->out, NULL);
}

static void add_list(wfs_json *json, const char *key, list *elements)
{
    wfs_json_end(&elements->json);
    json->out->failed |= elements->text.failed;
    wfs_text_add(wfs_json_value(json, key), elements->text.data, elements->text.length);
}

static int check(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_AUTO(checking) self = {arguments, malloc(WINDOW)};
    if (!self.window)
        return wfs_fail_memory(error);
    const char *path = arguments->shown;
    if (arguments->hashes && wfs_is_url(path) && strncasecmp(path, "hf:", strlen("hf:")) != 0)
        return wfs_fail(error, ENOTSUP,
                        "%s: --hashes needs a SHA-256 to compare with, and of the remote stores "
                        "only the Hub gives one",
                        path);
    start_list(&self.unread);
    start_list(&self.files);
    wfs_location_walk(arguments->paths[0], &(wfs_visitor){visit, visit_directory, &self});
    if (arguments->json && (self.count || self.unread.count || self.files.count)) {
        if (!self.count)
            start_json(&self);
        wfs_json_end(&self.json);
        add_list(&self.json, "unread", &self.unread);
        if (arguments->hashes)
            add_list(&self.json, "files", &self.files);
        wfs_json_finish(&self.json);
    }
    WFS_TRY(wfs_print(&self.out, error));
    if (!self.count)
        return wfs_fail(error, ENOENT, "%s: it holds no checkpoint%s", path,
                        self.unread.count ? " that can be served" : "");
    if (arguments->hashes && !self.hashed && !self.faults)
        return wfs_fail(error, ENOENT,
                        "%s: no file there has a SHA-256 for a name, as the blobs of a "
                        "Hugging Face cache and of Ollama do, so there is none to compare with",
                        path);
    return self.faults ? WFS_EXIT_FAULT : WFS_EXIT_FINE;
}

const wfs_command wfs_command_check = {
    .name = "check",
    .words = "PATH",
    .least = 1,
    .most = 1,
    .expects = "one path",
    .summary = "read every byte of every checkpoint at or below PATH",
    .options =
        {
            {"values", "also fail on NaN or infinity"},
            {"hashes", "also compare each blob of a cache with the SHA-256 in its name"},
            {"options", "how to read, as in threads=8,io=direct"},
            {"json", "print JSON"},
        },
    .example = "check --hashes ~/.cache/huggingface/hub",
    .run = check,
};

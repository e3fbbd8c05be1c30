/* weightfsctl export: a checkpoint as real files. */
#include <limits.h>

#include "base/path.h"
#include "ctl/ahead.h"
#include "ctl/command.h"
#include "ctl/jobs.h"
#include "ctl/numeric/overflow.h"
#include "ctl/write/outputs.h"
#include "ctl/write/predecessors.h"
#include "format/files/file_name.h"
#include "format/writer.h"

/* As many as GGUF can count. */
#define MAX_FILES UINT16_MAX
/* Stays in the L2 cache from the read to the write. */
#define WINDOW (512 * WFS_KIB)

typedef struct exporting {
    const wfs_manifest *manifest;
    const wfs_writer *writer;
    const char *out;
    wfs_span *spans;
    size_t count;
    uint64_t *offsets; /* of each tensor in its file */
    char **paths;      /* of the files, and then of any index */
    size_t path_count;
    const char **names; /* the ends of those */
    wfs_audience audience;
    wfs_outputs outputs;
    wfs_jobs jobs;
    wfs_layout layout; /* of the last output */
    uint64_t written;
} exporting;

static void exporting_clear(exporting *e)
{
    free(e->spans);
    free(e->offsets);
    for (size_t i = 0; i < e->path_count; i++)
        free(e->paths[i]);
    free(e->paths);
    free(e->names);
    wfs_outputs_clear(&e->outputs);
    wfs_jobs_clear(&e->jobs);
    wfs_layout_clear(&e->layout);
}

static int check_content(const exporting *e, const char *path, wfs_error *error)
{
    const wfs_manifest *manifest = e->manifest;
    if (!manifest->format)
        return wfs_fail(
            error, EACCES,
            "%s: its source is out of reach from here, and with it the types of its metadata",
            path);
    if (!manifest->tensor_count)
        return wfs_fail(error, EIO, "%s: it holds no tensors, so there is nothing to export", path);
    for (size_t i = 0; i < manifest->tensor_count; i++)
        if (wfs_writer_check(e->writer, &manifest->tensors[i], error) < 0)
            return wfs_fail(error, EIO, "%s: %s, in a .derive.json", path, error->message);
    for (size_t i = 0; e->writer->refuses_metadatum && i < manifest->metadata_count; i++) {
        const char *why = e->writer->refuses_metadatum(&manifest->metadata[i]);
        if (why)
            return wfs_fail(error, EIO, "%s: metadata key %s: %s", path, manifest->metadata[i].key,
                            why);
    }
    return 0;
}

/* A tensor that is larger than LIMIT has a file to itself. */
static int divide(exporting *e, uint64_t limit, wfs_error *error)
{
    wfs_span span = {0};
    uint64_t size = 0;
    for (size_t i = 0; i < e->manifest->tensor_count; i++, span.count++) {
        uint64_t next = e->manifest->tensors[i].info.size;
        if (limit && span.count && size + next > limit) {
            if (!WFS_APPEND(e->spans, e->count, span))
                return wfs_fail_memory(error);
            span = (wfs_span){i, 0, e->count};
            size = 0;
        }
        size += next;
        e->jobs.total += next;
    }
    if (!WFS_APPEND(e->spans, e->count, span) || !(e->names = calloc(e->count, sizeof(char *))))
        return wfs_fail_memory(error);
    if (!(e->offsets = calloc(e->manifest->tensor_count + 1, sizeof(*e->offsets))))
        return wfs_fail_memory(error);
    for (size_t i = 0; i < e->count; i++) {
        e->spans[i].total = e->count;
        e->spans[i].offsets = e->offsets;
    }
    if (e->count > MAX_FILES)
        return wfs_fail(error, EINVAL, "%s: more shards than the limit of %d", e->out, MAX_FILES);
    return 0;
}

/* The path of file NUMBER, or of the index for the number after the last. The caller frees it. */
static char *path_of(const exporting *e, size_t number)
{
    const char *extension = wfs_checkpoint_extension(wfs_path_name(e->out));
    if (number == e->count)
        return wfs_format("%s.index.json", e->out);
    if (e->count == 1)
        return strdup(e->out);
    return wfs_format("%.*s-%05zu-of-%05zu%s", (int)(extension - e->out), e->out, number + 1,
                      e->count, extension);
}

static size_t file_count(const exporting *e)
{
    return e->count + (e->count > 1 && e->writer->index);
}

static int consider_readers_of(exporting *e, wfs_source *source, wfs_error *error)
{
    struct stat status;
    if (!source || !wfs_source_is_local(source))
        return 0;
    if (stat(wfs_source_path(source), &status) < 0)
        return wfs_fail(error, errno, "%s: %m", wfs_source_path(source));
    wfs_audience_narrow(&e->audience, wfs_source_path(source), &status);
    return 0;
}

/* Before anything is written. */
static int prepare_paths(exporting *e, wfs_error *error)
{
    WFS_AUTOFREE char *directory =
        wfs_format("%.*s.", (int)(wfs_path_name(e->out) - e->out), e->out);
    if (!directory || !(e->paths = calloc(file_count(e), sizeof(char *))))
        return wfs_fail_memory(error);
    for (; e->path_count < file_count(e); e->path_count++)
        if (!(e->paths[e->path_count] = path_of(e, e->path_count)))
            return wfs_fail_memory(error);
    for (size_t i = 0; i < e->count; i++)
        e->names[i] = wfs_path_name(e->paths[i]);
    e->audience = wfs_audience_in(directory);
    for (size_t i = 0; i < e->manifest->source_count; i++)
        WFS_TRY(consider_readers_of(e, e->manifest->sources[i], error));
    WFS_TRY(consider_readers_of(e, e->manifest->index, error));
    wfs_succession succession = {e->out, directory, e->paths, e->path_count, e->manifest};
    return wfs_predecessors_settle(&succession, &e->outputs, &e->audience, error);
}

static int build_index(exporting *e, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    e->writer->index(&json, e->manifest, e->spans, e->names);
    if (json.failed)
        return wfs_fail_memory(error);
    wfs_layout_set_header(&e->layout, WFS_STEAL(json.data), json.length);
    return 0;
}

static int fail_overflow(const exporting *e, const wfs_overflow *overflow, wfs_error *error)
{
    size_t i = e->spans[e->outputs.count - 1].first;
    while (overflow->offset < e->offsets[i] ||
           overflow->offset - e->offsets[i] >= e->manifest->tensors[i].info.size)
        i++;
    const wfs_tensor *tensor = &e->manifest->tensors[i].info;
    return wfs_fail(
        error, ERANGE,
        "%s: tensor %s holds %g, which overflows in a cast and would be infinity or NaN "
        "in %s; give it a type with a wider range",
        wfs_source_path(e->manifest->sources[0]), tensor->name, overflow->value, tensor->dtype);
}

static int write_window(void *context, uint64_t number, void *scratch, uint64_t *done,
                        wfs_error *error)
{
    const exporting *e = context;
    uint64_t offset = number * WINDOW;
    wfs_overflow overflow;
    *done = wfs_min(WINDOW, e->layout.length - offset);
    WFS_TRY(wfs_read_ranges(&e->layout, offset, scratch, *done, NULL, error));
    WFS_TRY(wfs_overflow_find(&e->layout, offset, scratch, *done, &overflow, error));
    if (overflow.offset != WFS_NO_OVERFLOW)
        return fail_overflow(e, &overflow, error);
    return wfs_output_write(&e->outputs.files[e->outputs.count - 1], offset, scratch, *done, error);
}

static int write_file(exporting *e, size_t number, wfs_error *error)
{
    wfs_layout_clear(&e->layout);
    if (number < e->count)
        WFS_TRY(e->writer->layout(e->manifest, e->spans[number], &e->layout, error));
    else
        WFS_TRY(build_index(e, error));
    WFS_TRY(wfs_ahead_start(&e->layout, error));
    WFS_TRY(wfs_outputs_add_file(&e->outputs, e->paths[number], e->layout.length, e->audience.mode,
                                 error));
    e->written += e->layout.length;
    return wfs_jobs_run(&e->jobs, wfs_divide_up(e->layout.length, WINDOW), error);
}

static int report(const exporting *e, bool as_json, wfs_error *error)
{
    WFS_AUTO(wfs_text) out = {0};
    size_t tensors = e->manifest->tensor_count;
    if (as_json) {
        wfs_json json = {&out};
        wfs_json_object(&json, NULL);
        wfs_json_number(&json, "tensors", tensors);
        wfs_json_number(&json, "size", e->written);
        wfs_outputs_json(&e->outputs, &json);
        wfs_json_finish(&json);
    } else {
        wfs_text_safe(&out, e->out);
        wfs_text_printf(&out, ": %zu tensor%s, %s", tensors, tensors == 1 ? "" : "s",
                        WFS_SIZE(e->written));
        wfs_text_printf(&out, e->count > 1 ? " in %zu shards\n" : "\n", e->count);
    }
    return wfs_print(&out, error);
}

static int export(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = NULL;
    WFS_AUTO(exporting) e = {.out = arguments->paths[1], .outputs = {arguments->force}};
    if (!(e.writer = wfs_writer_for(wfs_path_name(e.out))))
        return wfs_fail(error, EINVAL,
                        "%s: its name has to end in .safetensors or .gguf, which says the format",
                        e.out);
    WFS_TRY(wfs_open_readable(arguments, 0, &checkpoint, &e.manifest, error));
    wfs_print_omissions(checkpoint);
    WFS_TRY(check_content(&e, checkpoint->location.path, error));
    e.jobs = (wfs_jobs){write_window, &e, WINDOW};
    WFS_TRY(divide(&e, arguments->shard_size, error));
    WFS_TRY(prepare_paths(&e, error));
    for (size_t i = 0; i < e.path_count; i++)
        WFS_TRY(write_file(&e, i, error));
    WFS_TRY(wfs_outputs_commit(&e.outputs, error));
    wfs_jobs_clear(&e.jobs);
    return report(&e, arguments->json, error);
}

const wfs_command wfs_command_export = {
    .name = "export",
    .words = "PATH OUT",
    .least = 2,
    .most = 2,
    .expects = "a path and a file to write",
    .summary = "write a checkpoint as a .safetensors or .gguf file",
    .options =
        {
            {"shard-size", "start another file where the tensors pass SIZE, as in 5G"},
            {"force", "replace files that exist"},
            {"json", "print JSON"},
        },
    .example = "export --shard-size 5G pytorch_model.bin model.safetensors",
    .run = export,
};

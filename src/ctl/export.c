/* weightfsctl export: a checkpoint as real files. */
#include <limits.h>

#include "base/path.h"
#include "ctl/command.h"
#include "ctl/jobs.h"
#include "ctl/outputs.h"
#include "format/discover/file_name.h"
#include "format/writer.h"

/* As many as GGUF can count. */
#define MAX_FILES UINT16_MAX

typedef struct exporting {
    const wfs_manifest *manifest;
    const wfs_writer *writer;
    const char *out;
    wfs_span *spans;
    size_t count;
    const char **names; /* of the files in their directory, each the end of its output's path */
    wfs_outputs outputs;
    wfs_jobs jobs;
    wfs_layout layout; /* of the last output */
    uint64_t written;
} exporting;

static void exporting_clear(exporting *e)
{
    free(e->spans);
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
    for (size_t i = 0; i < e->count; i++)
        e->spans[i].total = e->count;
    return e->count <= MAX_FILES
               ? 0
               : wfs_fail(error, EINVAL, "%s: more shards than the limit of %d", e->out, MAX_FILES);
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

static bool is_input(const wfs_manifest *manifest, const struct stat *status)
{
    for (size_t i = 0; i <= manifest->source_count; i++) {
        const wfs_source *source =
            i < manifest->source_count ? manifest->sources[i] : manifest->index;
        if (source && wfs_source_stamp(source)->inode == status->st_ino &&
            wfs_source_stamp(source)->device == status->st_dev)
            return true;
    }
    return false;
}

/* Before anything is written. A single file and an index of one name would each hide the other. */
static int check_paths(const exporting *e, wfs_error *error)
{
    struct stat status;
    WFS_AUTOFREE char *rival = e->count == 1 ? path_of(e, 1) : strdup(e->out);
    if (rival && lstat(rival, &status) == 0)
        return wfs_fail(error, EEXIST,
                        "%s: it exists, and is the same checkpoint's name; remove it first", rival);
    for (size_t i = 0; i < e->count + (e->count > 1 && e->writer->index); i++) {
        WFS_AUTOFREE char *path = path_of(e, i);
        if (!path || !rival)
            return wfs_fail_memory(error);
        if (stat(path, &status) == 0 &&
            (is_input(e->manifest, &status) || !S_ISREG(status.st_mode)))
            return wfs_fail(error, EEXIST, "%s: it is %s, which is never replaced", path,
                            S_ISREG(status.st_mode) ? "a file that the checkpoint is read from"
                                                    : "no regular file");
        WFS_TRY(wfs_outputs_check(&e->outputs, path, error));
    }
    return 0;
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

static int write_file(exporting *e, size_t number, wfs_error *error)
{
    WFS_AUTOFREE char *path = path_of(e, number);
    if (!path)
        return wfs_fail_memory(error);
    wfs_layout_clear(&e->layout);
    WFS_TRY(number < e->count ? e->writer->layout(e->manifest, e->spans[number], &e->layout, error)
                              : build_index(e, error));
    WFS_TRY(wfs_layout_hold(&e->layout, error));
    WFS_TRY(wfs_outputs_add(&e->outputs, path, e->layout.length, error));
    if (number < e->count)
        e->names[number] = wfs_path_name(e->outputs.files[number].path);
    e->written += e->layout.length;
    return wfs_output_fill(&e->outputs.files[number], &e->layout, &e->jobs, error);
}

static int report(const exporting *e, bool json, wfs_error *error)
{
    WFS_AUTO(wfs_text) out = {0};
    size_t tensors = e->manifest->tensor_count;
    if (json) {
        wfs_text_printf(&out, "{\"tensors\": %zu, \"size\": %ju, \"files\": [", tensors,
                        (uintmax_t)e->written);
        for (size_t i = 0; i < e->outputs.count; i++) {
            wfs_text_puts(&out, i ? ", " : "");
            wfs_text_json_string(&out, e->outputs.files[i].path);
        }
        wfs_text_puts(&out, "]}\n");
    } else {
        wfs_text_safe(&out, e->out);
        wfs_text_printf(&out, ": %zu tensor%s, %s", tensors, tensors == 1 ? "" : "s",
                        WFS_SIZE(e->written));
        wfs_text_printf(&out, e->count > 1 ? " in %zu shards\n" : "\n", e->count);
    }
    return wfs_print(&out, error);
}

int wfs_command_export(const wfs_arguments *arguments, wfs_error *error)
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
    WFS_TRY(divide(&e, arguments->shard_size, error));
    WFS_TRY(check_paths(&e, error));
    for (size_t i = 0; i < e.count + (e.count > 1 && e.writer->index); i++)
        WFS_TRY(write_file(&e, i, error));
    WFS_TRY(wfs_outputs_commit(&e.outputs, error));
    wfs_jobs_clear(&e.jobs);
    return report(&e, arguments->json, error);
}

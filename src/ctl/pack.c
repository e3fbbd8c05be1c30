/* weightfsctl pack and unpack: a directory again, with its safetensors in the other form. */
#include <fcntl.h>
#include <fts.h>
#include <libgen.h>

#include "base/path.h"
#include "core/decode/packed.h"
#include "ctl/command.h"
#include "ctl/packing.h"
#include "format/discover/file_name.h"
#include "format/discover/siblings.h"
#include "format/parse.h"
#include "format/reader.h"

typedef struct file {
    wfs_source *source;
    char *path; /* of its output */
    mode_t mode;
    wfs_extent content;
    wfs_manifest *manifest; /* of one that is to be packed */
} file;

typedef struct copying {
    bool packs;
    const char *out;
    char *staging;
    file *files;
    size_t count;
    size_t changed;
    uint64_t sizes[2]; /* read and written */
    wfs_outputs outputs;
    wfs_jobs jobs;
} copying;

static void copying_clear(copying *c)
{
    wfs_outputs_clear(&c->outputs);
    wfs_jobs_clear(&c->jobs);
    for (size_t i = 0; i < c->count; i++) {
        wfs_source_unref(c->files[i].source);
        wfs_manifest_unref(c->files[i].manifest);
        free(c->files[i].path);
    }
    free(c->files);
    free(c->staging);
}

WFS_DEFINE_AUTOPTR(FTS, fts_close)

/* Leaves the manifest NULL for a file that is something else than its name says. */
static int parse(file *f, const char *name, wfs_error *error)
{
    WFS_AUTOFREE char *directory = wfs_path_parent(wfs_source_path(f->source));
    wfs_dirent entry = {name, *wfs_source_stamp(f->source), f->mode};
    WFS_AUTOPTR(wfs_fileset) alone = directory ? wfs_fileset_single(directory, &entry) : NULL;
    WFS_AUTOPTR(wfs_manifest) manifest =
        alone ? wfs_fileset_parse(alone, error) : wfs_fail_memory_null(error);
    if (!manifest)
        return wfs_fail_with(error, error);
    if (manifest->format == wfs_safetensors_reader.format &&
        !(manifest->tensor_count && manifest->tensors->decoder))
        f->manifest = WFS_STEAL(manifest);
    return 0;
}

/* BELOW is its path from the top. */
static int add_file(copying *c, const FTSENT *entry, const char *below, wfs_error *error)
{
    char original[NAME_MAX + 1];
    wfs_stamp stamp = wfs_stamp_of(entry->fts_statp);
    const char *name = wfs_path_name(entry->fts_path);
    if (!WFS_APPEND(c->files, c->count,
                    (file){.mode = entry->fts_statp->st_mode, .content.size = stamp.size}))
        return wfs_fail_memory(error);
    file *f = &c->files[c->count - 1];
    if (!(f->source = wfs_source_new(entry->fts_path, &stamp)))
        return wfs_fail_memory(error);
    bool is_packed = wfs_packed_name(name, original);
    WFS_AUTOFREE char *rival = wfs_format("%.*s%s", (int)(name - entry->fts_path), entry->fts_path,
                                          is_packed ? original : "");
    if (is_packed && entry->fts_level && rival && access(rival, F_OK) == 0)
        return wfs_fail(error, EEXIST, "%s: it would meet %s in one name; move one of them away",
                        entry->fts_path, original);
    if (c->packs && wfs_is_named_safetensors(name))
        WFS_TRY(parse(f, name, error));
    bool unpacks = !c->packs && is_packed;
    WFS_TRY(unpacks ? wfs_packed_open(f->source, &f->content, error) : 0);
    f->path = wfs_format("%s/%.*s%s", c->out,
                         (int)(strlen(below) - (unpacks ? strlen(WFS_PACKED_SUFFIX) : 0)), below,
                         f->manifest ? WFS_PACKED_SUFFIX : "");
    c->changed += unpacks || f->manifest;
    c->sizes[0] += stamp.size;
    c->jobs.total += f->content.size * (1 + c->packs + (f->manifest != NULL));
    return f->path && rival ? 0 : wfs_fail_memory(error);
}

static int add_entry(copying *c, const FTSENT *entry, size_t top_length, wfs_error *error)
{
    const char *path = entry->fts_path;
    const char *below =
        entry->fts_level ? path + top_length + (path[top_length] == '/') : wfs_path_name(path);
    switch (entry->fts_info) {
    case FTS_F:
        return add_file(c, entry, below, error);
    case FTS_D:
        return entry->fts_level
                   ? wfs_outputs_add_directory(&c->outputs, wfs_path_join(c->out, below),
                                               entry->fts_statp->st_mode, error)
                   : 0;
    case FTS_DP:
        return 0;
    case FTS_DC:
        return wfs_fail(error, ELOOP, "%s: a link to a directory above it", path);
    case FTS_SLNONE:
        return wfs_fail(error, ENOENT, "%s: a dangling link", path);
    case FTS_DEFAULT:
        return wfs_fail(error, EINVAL, "%s: neither a regular file nor a directory", path);
    default:
        return wfs_fail(error, entry->fts_errno, "%s: %s", path, strerror(entry->fts_errno));
    }
}

static int compare_entries(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

/* An absolute path, whose last link is left for the walk: a file of the Hub's cache keeps its name.
 */
static char *find_top(const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    WFS_AUTOFREE char *here = getcwd(NULL, 0);
    char *top = NULL;
    if (access(path, F_OK) == 0)
        top = *path == '/' ? strdup(path) : here ? wfs_path_join(here, path) : NULL;
    else if (wfs_location_find(&location, path, error) < 0)
        return NULL;
    else
        top = wfs_path_parent(location.path);
    return top ? top : wfs_fail_memory_null(error);
}

static int list(copying *c, const char *path, wfs_error *error)
{
    WFS_AUTOFREE char *top = find_top(path, error);
    if (!top)
        return wfs_fail_with(error, error);
    WFS_AUTOPTR(FTS) walk = fts_open((char *[]){top, NULL}, FTS_LOGICAL, compare_entries);
    for (const FTSENT *entry; walk && (errno = 0, entry = fts_read(walk));)
        WFS_TRY(add_entry(c, entry, strlen(top), error));
    if (errno)
        return wfs_fail(error, errno, "%s: %m", path);
    return c->changed ? 0
                      : wfs_fail(error, ENOENT, "%s: it holds no %s file", path,
                                 c->packs ? "unpacked safetensors" : "packed");
}

/* The files wait on the file system that OUT is or will be on. */
static int prepare_out(copying *c, const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_text) names = {0};
    struct stat status;
    if (*c->out && lstat(c->out, &status) == 0) {
        if (wfs_names_read(c->out, &names, NULL) < 0 || names.length)
            return wfs_fail(error, EEXIST, "%s: it exists, and is not an empty directory", c->out);
        c->outputs.staging = c->out;
        return 0;
    }
    if (!*c->out || !(c->staging = strdup(c->out)))
        return *c->out ? wfs_fail_memory(error)
                       : wfs_fail(error, ENOENT, "the path to write is empty");
    c->outputs.staging = dirname(c->staging);
    bool is_directory = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    return wfs_outputs_add_directory(&c->outputs, strdup(c->out),
                                     is_directory ? status.st_mode : 0777, error);
}

static int write_file(copying *c, const file *f, wfs_error *error)
{
    WFS_AUTO(wfs_layout) layout = {0};
    wfs_decoder decoder = wfs_decoder_new(f->content, WFS_DTYPE_UNKNOWN);
    struct stat status;
    WFS_TRY(wfs_layout_add(&layout, 0, f->manifest ? f->manifest->sources[0] : f->source,
                           wfs_extent_is_plain(&f->content) ? NULL : &decoder, 0, f->content.size,
                           error));
    WFS_TRY(wfs_layout_hold(&layout, error));
    WFS_TRY(wfs_outputs_add_file(&c->outputs, f->path, f->manifest ? 0 : layout.length, f->mode,
                                 error));
    const wfs_output *output = &c->outputs.files[c->outputs.count - 1];
    WFS_TRY(f->manifest ? wfs_pack_file(f->manifest, output, &c->jobs, error)
                        : wfs_output_fill(output, &layout, &c->jobs, error));
    if (c->packs)
        WFS_TRY(wfs_read_back(output, f->manifest != NULL,
                              f->manifest ? f->manifest->sources[0] : f->source, &c->jobs, error));
    if (fstat(output->fd, &status) < 0)
        return wfs_fail(error, errno, "%s: %m", f->path);
    c->sizes[1] += (uint64_t)status.st_size;
    return 0;
}

static int report(const copying *c, bool json, wfs_error *error)
{
    WFS_AUTO(wfs_text) out = {0};
    if (json) {
        wfs_text_printf(&out, "{\"read\": %ju, \"size\": %ju, \"files\": [", (uintmax_t)c->sizes[0],
                        (uintmax_t)c->sizes[1]);
        for (size_t i = 0; i < c->count; i++) {
            wfs_text_puts(&out, i ? ", " : "");
            wfs_text_json_string(&out, c->files[i].path);
        }
        wfs_text_puts(&out, "]}\n");
    } else {
        wfs_text_safe(&out, c->out);
        wfs_text_printf(&out, ": %zu of %zu files %s; %s from %s (%.3f)\n", c->changed, c->count,
                        c->packs ? "packed and checked" : "unpacked", WFS_SIZE(c->sizes[1]),
                        WFS_SIZE(c->sizes[0]), (double)c->sizes[1] / (double)c->sizes[0]);
    }
    return wfs_print(&out, error);
}

static int copy(const wfs_arguments *arguments, bool packs, wfs_error *error)
{
    WFS_AUTO(copying) c = {packs, arguments->paths[1]};
    WFS_TRY(prepare_out(&c, arguments->paths[0], error));
    WFS_TRY(list(&c, arguments->paths[0], error));
    for (size_t i = 0; i < c.count; i++)
        WFS_TRY(write_file(&c, &c.files[i], error));
    WFS_TRY(wfs_outputs_commit(&c.outputs, error));
    wfs_jobs_clear(&c.jobs);
    return report(&c, arguments->json, error);
}

int wfs_command_pack(const wfs_arguments *arguments, wfs_error *error)
{
    return copy(arguments, true, error);
}

int wfs_command_unpack(const wfs_arguments *arguments, wfs_error *error)
{
    return copy(arguments, false, error);
}

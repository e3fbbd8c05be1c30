/* weightfsctl pack and unpack: a directory again, with its safetensors in the other form. */
#include <assert.h>
#include <libgen.h>

#include "base/path.h"
#include "ctl/command.h"
#include "ctl/write/audience.h"
#include "ctl/write/inventory.h"
#include "ctl/write/packing.h"
#include "ctl/write/recovery.h"
#include "decode/packed/packed.h"
#include "format/files/file_name.h"
#include "format/files/siblings.h"
#include "format/parse.h"
#include "format/reader.h"
#include "format/unfinished.h"

/* No loader looks for a name that ends so. */
#define DAMAGED_SUFFIX ".damaged"

/* What becomes of the item of the same number. */
typedef struct file {
    wfs_source *source; /* NULL if it is not to be written */
    wfs_extent content;
    wfs_manifest *manifest; /* if it is to be packed, under this name and every other that it has */
    bool is_converted;      /* packed or unpacked, rather than copied */
    size_t output;          /* its number among those */
    wfs_damage damage;
} file;

typedef struct copying {
    bool packs;
    bool keeps_going;
    const char *out;
    char *staging;
    wfs_inventory inventory;
    file *files;
    size_t converted;
    size_t linked;
    size_t damaged;
    uint64_t bytes_read;
    uint64_t bytes_written;
    wfs_outputs outputs;
    wfs_jobs jobs;
} copying;

static void copying_clear(copying *c)
{
    wfs_outputs_clear(&c->outputs);
    wfs_jobs_clear(&c->jobs);
    for (size_t i = 0; c->files && i < c->inventory.count; i++) {
        wfs_source_unref(c->files[i].source);
        wfs_manifest_unref(c->files[i].manifest);
        wfs_damage_clear(&c->files[i].damage);
    }
    wfs_inventory_clear(&c->inventory);
    free(c->files);
    free(c->staging);
}

/* For the copy of PATH, which has another owner and perhaps another group, and lacks its ACL. */
static mode_t mode_for(const copying *c, const char *path)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return S_IRUSR | S_IWUSR;
    wfs_audience audience = wfs_audience_in(c->outputs.staging);
    audience.mode = status.st_mode | S_IRUSR;
    wfs_audience_narrow(&audience, path, &status);
    return audience.mode;
}

/* Whether unpack takes the file for a packed one. A blob's name does not say what it holds. */
static int tell_packed(wfs_source *source, bool *is_packed, wfs_error *error)
{
    const char *name = wfs_path_name(wfs_source_path(source));
    char original[NAME_MAX + 1];
    char magic[sizeof(WFS_PACKED_MAGIC) - 1];
    *is_packed = wfs_packed_name(name, original);
    /* Without the suffix, it must not be "", "." or "..". */
    size_t stem = wfs_sub_sat(strlen(name), strlen(WFS_PACKED_SUFFIX));
    bool has_stem = stem > strlen("..") || strspn(name, ".") < stem;
    if (*is_packed || !has_stem || !wfs_has_suffix(name, WFS_PACKED_SUFFIX) ||
        wfs_source_size(source) < sizeof(magic))
        return 0;
    WFS_TRY(wfs_source_read(source, 0, magic, sizeof(magic), error));
    *is_packed = memcmp(magic, WFS_PACKED_MAGIC, sizeof(magic)) == 0;
    return 0;
}

/* PATH, the item's or the end of that, as it is in the other form. The caller frees it. */
static char *renamed(const copying *c, const file *f, const char *path)
{
    if (!f->is_converted)
        return strdup(path);
    if (c->packs)
        return wfs_format("%s" WFS_PACKED_SUFFIX, path);
    return strndup(path, strlen(path) - strlen(WFS_PACKED_SUFFIX));
}

static int check_rival(const copying *c, size_t number, wfs_error *error)
{
    const wfs_item *item = &c->inventory.items[number];
    struct stat status;
    if (!c->files[number].is_converted || c->inventory.count == 1)
        return 0;
    WFS_AUTOFREE char *rival = renamed(c, &c->files[number], item->path);
    if (!rival)
        return wfs_fail_memory(error);
    if (lstat(rival, &status) == 0)
        return wfs_fail(error, EEXIST, "%s: it would meet %s in one name; move one of them away",
                        item->path, wfs_path_name(rival));
    return 0;
}

/* Leaves MANIFEST NULL for a file that is something else than its name says. */
static int parse(const wfs_item *item, wfs_manifest **manifest, wfs_error *error)
{
    WFS_AUTOFREE char *directory = wfs_path_parent(item->path);
    wfs_dirent entry = {wfs_path_name(item->path), item->identity.stamp, item->mode};
    WFS_AUTOPTR(wfs_fileset) alone = directory ? wfs_fileset_single(directory, &entry) : NULL;
    WFS_AUTOPTR(wfs_manifest) parsed =
        alone ? wfs_fileset_parse(alone, error) : wfs_fail_memory_null(error);
    if (!parsed)
        return wfs_fail_with(error, error);
    if (parsed->format == wfs_safetensors_reader.format &&
        !(parsed->tensor_count && parsed->tensors->decoder))
        *manifest = WFS_STEAL(parsed);
    return 0;
}

/* Under any of its names, the first of which comes to have the manifest. */
static int find_safetensors(copying *c, wfs_error *error)
{
    for (size_t i = 0; i < c->inventory.count; i++) {
        const wfs_item *item = &c->inventory.items[i];
        wfs_manifest **manifest = &c->files[item->first].manifest;
        WFS_TRY(wfs_item_check(item, error));
        if (S_ISREG(item->mode) && !*manifest &&
            wfs_is_named_safetensors(wfs_path_name(item->path)))
            WFS_TRY(parse(item, manifest, error));
    }
    return 0;
}

static int examine(copying *c, size_t number, wfs_error *error)
{
    const wfs_item *item = &c->inventory.items[number];
    file *f = &c->files[number];
    bool is_packed;
    WFS_TRY(wfs_item_check(item, error));
    if (S_ISDIR(item->mode))
        return wfs_outputs_add_directory(&c->outputs, wfs_path_join(c->out, item->below),
                                         mode_for(c, item->path), error);
    WFS_AUTOPTR(wfs_source) source = wfs_source_new(item->path, &item->identity.stamp);
    WFS_TRY(source ? tell_packed(source, &is_packed, error) : wfs_fail_memory(error));
    if (c->packs && is_packed)
        return wfs_fail(error, EEXIST,
                        "%s: unpack would not give it back, since it takes it for a packed file; "
                        "unpack it first, or move it away",
                        item->path);
    f->is_converted = is_packed || c->files[item->first].manifest;
    f->content.size = wfs_source_size(source);
    WFS_TRY(check_rival(c, number, error));
    if (c->keeps_going) {
        WFS_TRY(wfs_recovery_open(source, is_packed, &f->content, &f->damage, error));
    } else {
        WFS_TRY(wfs_source_check_finished(source, error));
        WFS_TRY(is_packed ? wfs_packed_open(source, &f->content, error) : 0);
    }
    f->source = WFS_STEAL(source);
    return 0;
}

/* For a failure that has to do with one of the files that are read. */
static int name_the_cure(const copying *c, wfs_error *error)
{
    if (c->packs || c->keeps_going || error->code == ENOMEM)
        return wfs_fail_with(error, error);
    return wfs_fail(error, error->code, "%s; unpack --keep-going recovers all else",
                    error->message);
}

static int plan(copying *c, const char *path, wfs_error *error)
{
    WFS_TRY(wfs_inventory_take(&c->inventory, path, c->out, error));
    if (!(c->files = calloc(c->inventory.count + 1, sizeof(file))))
        return wfs_fail_memory(error);
    if (c->packs)
        WFS_TRY(find_safetensors(c, error));
    bool has_work = false;
    for (size_t i = 0; i < c->inventory.count; i++) {
        file *f = &c->files[i];
        if (examine(c, i, error) < 0)
            WFS_TRY(c->keeps_going ? wfs_damage_note(&f->damage, error) : name_the_cure(c, error));
        has_work |= f->is_converted || f->damage.cause;
        /* It is hashed, written, and read back. */
        if (f->source && c->inventory.items[i].first == i)
            c->jobs.total += f->content.size * ((f->manifest != NULL) + 1u + c->packs);
    }
    return has_work ? 0
                    : wfs_fail(error, ENOENT, "%s: it holds no %s file", path,
                               c->packs ? "unpacked safetensors" : "packed");
}

/* The files wait on the file system that OUT is or will be on. */
static int prepare_out(copying *c, const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_text) names = {0};
    struct stat status;
    if (!*c->out)
        return wfs_fail(error, ENOENT, "the path to write is empty");
    if (lstat(c->out, &status) == 0) {
        if (wfs_names_read(c->out, &names, NULL) < 0 || names.length)
            return wfs_fail(error, EEXIST, "%s: it exists, and is not an empty directory", c->out);
        c->outputs.staging = c->out;
        return 0;
    }
    if (!(c->staging = strdup(c->out)))
        return wfs_fail_memory(error);
    c->outputs.staging = dirname(c->staging);
    bool is_directory = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    return wfs_outputs_add_directory(&c->outputs, strdup(c->out),
                                     is_directory ? mode_for(c, path) : 0777, error);
}

/* An earlier recovery may have left a file of that name among those that are copied. */
static int mark_damaged(const copying *c, size_t number, wfs_output *output, wfs_error *error)
{
    WFS_AUTO(wfs_text) suffix = {0};
    WFS_AUTOFREE char *stem = renamed(c, &c->files[number], c->inventory.items[number].path);
    struct stat status;
    for (bool is_taken = true; is_taken;) {
        wfs_text_puts(&suffix, DAMAGED_SUFFIX);
        WFS_AUTOFREE char *rival =
            stem && !suffix.failed ? wfs_format("%s%s", stem, suffix.data) : NULL;
        if (!rival)
            return wfs_fail_memory(error);
        is_taken = c->inventory.count > 1 && lstat(rival, &status) == 0;
    }
    char *path = wfs_format("%s%s", output->path, suffix.data);
    if (!path)
        return wfs_fail_memory(error);
    free(output->path);
    output->path = path;
    return 0;
}

static int fill(copying *c, size_t number, const wfs_layout *layout, wfs_error *error)
{
    file *f = &c->files[number];
    const wfs_manifest *manifest = c->files[c->inventory.items[number].first].manifest;
    wfs_output *output = &c->outputs.files[f->output];
    if (c->keeps_going) {
        WFS_TRY(wfs_recover(f->source, &f->content, output, &c->jobs, &f->damage, error));
        if (f->damage.lost_count || f->damage.is_uncertain)
            WFS_TRY(mark_damaged(c, number, output, error));
        return 0;
    }
    int result = manifest ? wfs_pack_file(f->source, manifest, output, &c->jobs, error)
                          : wfs_output_fill(output, layout, &c->jobs, error);
    WFS_TRY(result == -EIO ? name_the_cure(c, error) : result);
    return c->packs ? wfs_read_back(output, f->is_converted, f->source, &c->jobs, error) : 0;
}

static int write_file(copying *c, size_t number, const char *path, wfs_error *error)
{
    const wfs_item *item = &c->inventory.items[number];
    file *f = &c->files[number];
    WFS_AUTO(wfs_layout) layout = {0};
    wfs_decoder decoder = wfs_decoder_new(f->content, WFS_DTYPE_UNKNOWN);
    struct stat status;
    WFS_TRY(wfs_layout_add(&layout, 0, f->source,
                           wfs_extent_is_plain(&f->content) ? NULL : &decoder, 0, f->content.size,
                           error));
    if (wfs_layout_hold(&layout, error) < 0)
        return c->keeps_going ? wfs_damage_note(&f->damage, error) : name_the_cure(c, error);
    bool is_size_known = c->packs ? !f->is_converted : !c->keeps_going;
    WFS_TRY(wfs_outputs_add_file(&c->outputs, path, is_size_known ? layout.length : 0,
                                 mode_for(c, item->path), error));
    WFS_TRY(fill(c, number, &layout, error));
    if (fstat(c->outputs.files[f->output].fd, &status) < 0)
        return wfs_fail(error, errno, "%s: %m", path);
    c->bytes_read += item->first == number ? item->identity.stamp.size : 0;
    c->bytes_written += (uint64_t)status.st_size;
    return 0;
}

/* A file is written once, and its other names become hard links. */
static int add_output(copying *c, size_t number, wfs_error *error)
{
    const wfs_item *item = &c->inventory.items[number];
    const file *first = &c->files[item->first];
    file *f = &c->files[number];
    WFS_AUTOFREE char *below = renamed(c, f, item->below);
    WFS_AUTOFREE char *path = below ? wfs_path_join(c->out, below) : NULL;
    if (!path)
        return wfs_fail_memory(error);
    f->output = c->outputs.count;
    bool is_linked = false;
    if (first != f && first->is_converted == f->is_converted && !first->damage.cause &&
        !f->damage.cause)
        WFS_TRY(wfs_outputs_add_link(&c->outputs, path, first->output, &is_linked, error));
    if (!is_linked)
        WFS_TRY(write_file(c, number, path, error));
    if (f->output < c->outputs.count) {
        f->damage.output = c->outputs.files[f->output].path;
        c->converted += f->is_converted && !f->damage.lost_count && !f->damage.is_uncertain;
    }
    c->linked += is_linked;
    return 0;
}

static void report_json(const copying *c, wfs_text *out)
{
    wfs_json json = {out};
    wfs_json_object(&json, NULL);
    wfs_json_number(&json, "read", c->bytes_read);
    wfs_json_number(&json, "size", c->bytes_written);
    wfs_outputs_json(&c->outputs, &json);
    if (c->keeps_going) {
        wfs_json_array(&json, "damaged");
        for (size_t i = 0; i < c->inventory.count; i++)
            if (c->files[i].damage.cause)
                wfs_damage_json(&c->files[i].damage, &json);
        wfs_json_end(&json);
    }
    wfs_json_finish(&json);
}

static void report_text(const copying *c, wfs_text *out)
{
    for (size_t i = 0; i < c->inventory.count; i++)
        if (c->files[i].damage.cause)
            wfs_damage_text(&c->files[i].damage, out);
    wfs_text_safe(out, c->out);
    wfs_text_printf(out, ": %zu of %zu files %s", c->converted, c->outputs.count,
                    c->packs ? "packed and checked" : "unpacked");
    if (c->linked)
        wfs_text_printf(out, ", %zu stored as a hard link", c->linked);
    if (c->damaged)
        wfs_text_printf(out, ", %zu damaged in the source\n", c->damaged);
    else
        wfs_text_printf(out, "; %s from %s (%.3f)\n", WFS_SIZE(c->bytes_written),
                        WFS_SIZE(c->bytes_read), (double)c->bytes_written / (double)c->bytes_read);
}

static int copy(const wfs_arguments *arguments, bool packs, wfs_error *error)
{
    WFS_AUTO(copying) c = {packs, arguments->keep_going, arguments->paths[1]};
    WFS_AUTO(wfs_text) out = {0};
    WFS_TRY(prepare_out(&c, arguments->paths[0], error));
    WFS_TRY(plan(&c, arguments->paths[0], error));
    assert(c.files);
    for (size_t i = 0; i < c.inventory.count; i++) {
        if (c.files[i].source)
            WFS_TRY(add_output(&c, i, error));
        c.damaged += c.files[i].damage.cause != NULL;
    }
    /* The original may be deleted next. So it is looked at again last, after the long wait. */
    WFS_TRY(wfs_outputs_sync(&c.outputs, error));
    if (!c.damaged)
        WFS_TRY(wfs_inventory_verify(&c.inventory, error));
    (arguments->json ? report_json : report_text)(&c, &out);
    WFS_TRY(out.failed ? wfs_fail_memory(error) : wfs_outputs_commit(&c.outputs, error));
    wfs_jobs_clear(&c.jobs);
    WFS_TRY(wfs_print(&out, error));
    return c.damaged ? WFS_EXIT_FAULT : WFS_EXIT_FINE;
}

int wfs_command_pack(const wfs_arguments *arguments, wfs_error *error)
{
    return copy(arguments, true, error);
}

int wfs_command_unpack(const wfs_arguments *arguments, wfs_error *error)
{
    return copy(arguments, false, error);
}

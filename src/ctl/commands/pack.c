/* weightfsctl pack and unpack: a directory again, with its safetensors in the other form. This
 * writes what write/copying.c has planned, and reports on it. */
#include <assert.h>

#include "base/path.h"
#include "ctl/ahead.h"
#include "ctl/command.h"
#include "ctl/write/copying.h"
#include "ctl/write/packing.h"

/* No loader looks for a name that ends so. */
#define DAMAGED_SUFFIX ".damaged"

/* An earlier recovery may have left a file of that name among those that are copied. */
static int mark_damaged(const wfs_copying *c, size_t number, wfs_output *output, wfs_error *error)
{
    WFS_AUTO(wfs_text) suffix = {0};
    WFS_AUTOFREE char *stem =
        wfs_copying_name(c, &c->files[number], c->inventory.items[number].path);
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

static int fill(wfs_copying *c, size_t number, wfs_layout *layout, wfs_error *error)
{
    wfs_copied_file *f = &c->files[number];
    const wfs_manifest *manifest = c->files[c->inventory.items[number].first].manifest;
    wfs_output *output = &c->outputs.files[f->output];
    if (c->keeps_going) {
        WFS_TRY(wfs_recover(layout, f->source, &f->content, output, &c->jobs, &f->damage, error));
        if (f->damage.lost_count || f->damage.is_uncertain)
            WFS_TRY(mark_damaged(c, number, output, error));
        return 0;
    }
    int result;
    const wfs_manifest *base = f->base ? f->base->manifest : NULL;
    wfs_source_announce(f->source, 0, wfs_source_size(f->source));
    if (f->difference && wfs_ahead_start(layout, error) < 0)
        return wfs_copying_fault(c, f, error);
    if (manifest)
        result = wfs_pack_file(f->source, manifest, &base, output, &c->jobs, error);
    else
        result = wfs_output_fill(output, layout, &c->jobs, error);
    if (result == -EIO)
        return wfs_copying_fault(c, f, error);
    if (result < 0 || !c->packs)
        return result;
    if (f->base && base) {
        f->base->is_used = true;
        c->differences++;
    }
    return wfs_read_back(output, f->is_converted, base, f->source, &c->jobs, error);
}

static int write_file(wfs_copying *c, size_t number, const char *path, wfs_error *error)
{
    const wfs_item *item = &c->inventory.items[number];
    wfs_copied_file *f = &c->files[number];
    WFS_AUTO(wfs_layout) layout = {0};
    struct stat status;
    WFS_TRY(wfs_content_layout(f->source, &f->content, f->difference, &layout, error));
    if (wfs_layout_hold(&layout, error) < 0)
        return wfs_copying_fault(c, f, error);
    bool is_size_known = c->packs ? !f->is_converted : !c->keeps_going;
    WFS_TRY(wfs_outputs_add_file(&c->outputs, path, is_size_known ? layout.length : 0,
                                 wfs_copying_mode(c, item->path), error));
    WFS_TRY(fill(c, number, &layout, error));
    if (fstat(c->outputs.files[f->output].fd, &status) < 0)
        return wfs_fail(error, errno, "%s: %m", path);
    c->bytes_read += item->first == number ? item->identity.stamp.size : 0;
    c->bytes_written += (uint64_t)status.st_size;
    return 0;
}

/* A file is written once, and its other names become hard links. */
static int add_output(wfs_copying *c, size_t number, wfs_error *error)
{
    const wfs_item *item = &c->inventory.items[number];
    const wfs_copied_file *first = &c->files[item->first];
    wfs_copied_file *f = &c->files[number];
    WFS_AUTOFREE char *below = wfs_copying_name(c, f, item->below);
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

static void report_json(const wfs_copying *c, wfs_text *out)
{
    wfs_json json = {out};
    wfs_json_object(&json, NULL);
    wfs_json_number(&json, "read", c->bytes_read);
    wfs_json_number(&json, "size", c->bytes_written);
    wfs_outputs_json(&c->outputs, &json);
    if (c->base) {
        wfs_json_array(&json, "bases");
        for (size_t i = 0; i < c->bases.count; i++)
            if (c->bases.all[i]->is_used)
                wfs_json_string(&json, NULL, c->bases.all[i]->path);
        wfs_json_end(&json);
    }
    if (c->keeps_going) {
        wfs_json_array(&json, "damaged");
        for (size_t i = 0; i < c->inventory.count; i++)
            if (c->files[i].damage.cause)
                wfs_damage_json(&c->files[i].damage, &json);
        wfs_json_end(&json);
    }
    wfs_json_finish(&json);
}

static void report_text(const wfs_copying *c, wfs_text *out)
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
    for (size_t i = 0; i < c->bases.count; i++) {
        if (!c->bases.all[i]->is_used)
            continue;
        wfs_text_puts(out, "It cannot be read without its base, so keep ");
        wfs_text_safe(out, c->bases.all[i]->path);
        wfs_text_puts(out, "\n");
    }
    if (c->base && !c->differences)
        wfs_text_puts(out, "The base saves nothing, so the result does not need it.\n");
}

static int copy(const wfs_arguments *arguments, bool packs, wfs_error *error)
{
    WFS_AUTO(wfs_copying) c = {packs, arguments->keep_going, arguments->paths[1], arguments->base};
    WFS_AUTO(wfs_text) out = {0};
    /* A failure of the network would be taken for damage. */
    if (arguments->keep_going && wfs_is_url(arguments->paths[0]))
        return wfs_fail(error, ENOTSUP,
                        "%s: --keep-going is for local files; give it the directory that "
                        "`weightfsctl fetch` prints",
                        arguments->shown);
    WFS_TRY(wfs_copying_plan(&c, arguments->paths[0], error));
    assert(c.files);
    for (size_t i = 0; i < c.inventory.count; i++) {
        if (c.files[i].source)
            WFS_TRY(add_output(&c, i, error));
        c.damaged += c.files[i].damage.cause != NULL;
    }
    for (size_t i = 0; i < c.bases.count; i++)
        if (c.bases.all[i]->is_used)
            WFS_TRY(wfs_base_record(c.bases.all[i], c.out, &c.outputs, &c.bytes_written, error));
    /* The original may be deleted next. So it is looked at again last, after the long wait. */
    WFS_TRY(wfs_outputs_sync(&c.outputs, error));
    if (!c.damaged)
        WFS_TRY(wfs_inventory_verify(&c.inventory, error));
    if (arguments->json)
        report_json(&c, &out);
    else
        report_text(&c, &out);
    if (out.failed)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_outputs_commit(&c.outputs, error));
    wfs_jobs_clear(&c.jobs);
    WFS_TRY(wfs_print(&out, error));
    return c.damaged ? WFS_EXIT_FAULT : WFS_EXIT_FINE;
}

static int pack(const wfs_arguments *arguments, wfs_error *error)
{
    return copy(arguments, true, error);
}

static int unpack(const wfs_arguments *arguments, wfs_error *error)
{
    return copy(arguments, false, error);
}

const wfs_command wfs_command_pack = {
    .name = "pack",
    .words = "PATH OUT",
    .least = 2,
    .most = 2,
    .expects = "a path and a directory to write",
    .summary = "write a model's directory again, with its safetensors packed",
    .options =
        {
            {"base", "store only the difference from this checkpoint"},
            {"json", "print JSON"},
        },
    .example = "pack models/llama packed/llama",
    .run = pack,
};

const wfs_command wfs_command_unpack = {
    .name = "unpack",
    .words = "PATH OUT",
    .least = 2,
    .most = 2,
    .expects = "a path and a directory to write",
    .summary = "give back the original files of a packed model",
    .options =
        {
            {"keep-going", "write all that is not damaged, and say what is"},
            {"json", "print JSON"},
        },
    .example = "unpack packed/llama models/llama",
    .run = unpack,
};

/* weightfsctl cat: one tensor, as bytes, as an .npy file, or as values. */
#include "ctl/ahead.h"
#include "ctl/command.h"
#include "ctl/numeric/array_text.h"
#include "ctl/output.h"
#include "format/numpy/npy.h"

#define WINDOW WFS_MIB

/* The bar would break into the values on a terminal. */
static void show_progress(wfs_bar *bar, uint64_t done, uint64_t total)
{
    if (!isatty(STDOUT_FILENO))
        wfs_bar_draw(bar, done, total);
}

static int print_layout(wfs_layout *layout, wfs_error *error)
{
    WFS_AUTO(wfs_bar) bar = {0};
    WFS_AUTOFREE char *bytes = aligned_alloc(WFS_KIB, WINDOW);
    if (!bytes)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_ahead_start(layout, error));
    for (uint64_t at = 0; at < layout->length; at += WINDOW) {
        size_t length = wfs_min(layout->length - at, WINDOW);
        WFS_TRY(wfs_read_ranges(layout, at, bytes, length, NULL, error));
        WFS_TRY(wfs_print(&(wfs_text){.data = bytes, .length = length}, error));
        show_progress(&bar, at, layout->length);
    }
    return 0;
}

/* How many of the nested lists of SHAPE start at number INDEX, and so end just before it. */
static size_t lists_at(const uint64_t *shape, size_t rank, uint64_t index)
{
    size_t depth = 0;
    for (; depth < rank && index % shape[rank - 1 - depth] == 0; depth++)
        index /= shape[rank - 1 - depth];
    return depth;
}

static void add_value(wfs_text *out, const wfs_values *values, size_t i, wfs_dtype dtype)
{
    if (dtype == WFS_DTYPE_BOOL)
        wfs_text_puts(out, values->numbers[i] ? "true" : "false");
    else if (!wfs_values_integer(values, i, out))
        wfs_text_real(out, values->numbers[i], false);
}

static int print_json(wfs_values *values, const wfs_manifest_tensor *stored, wfs_error *error)
{
    WFS_AUTO(wfs_bar) bar = {0};
    WFS_AUTO(wfs_text) out = {0};
    uint64_t shape[WFS_MAX_RANK + 1];
    size_t rank = stored->info.rank;
    uint64_t count = wfs_values_count(stored);
    memcpy(shape, stored->info.shape, rank * sizeof(*shape));
    if (wfs_dtype_is_complex(stored->dtype))
        shape[rank++] = 2;

    WFS_TRY(wfs_ahead_start(&values->layout, error));
    wfs_json json = {&out};
    wfs_json_tensor(&json, &stored->info);
    wfs_json_key(&json, "values", strlen("values"));
    if (count == 0) {
        wfs_json_array(&json, NULL);
        wfs_json_end(&json);
    }
    size_t lists = rank; /* that start at the next number */
    for (uint64_t done = 0; done < count; done += values->count) {
        WFS_TRY(wfs_values_next(values, error));
        for (size_t i = 0; i < values->count; i++) {
            for (size_t opened = 0; opened < lists; opened++)
                wfs_json_array(&json, NULL);
            add_value(wfs_json_value(&json, NULL), values, i, stored->dtype);
            lists = lists_at(shape, rank, done + i + 1);
            for (size_t closed = 0; closed < lists; closed++)
                wfs_json_end(&json);
        }
        WFS_TRY(wfs_print(&out, error));
        show_progress(&bar, (uint64_t)((double)done / (double)count * (double)stored->info.size),
                      stored->info.size);
    }
    wfs_json_finish(&json);
    return wfs_print(&out, error);
}

static int print_values(const wfs_manifest *manifest, const wfs_manifest_tensor *stored, bool json,
                        wfs_error *error)
{
    WFS_AUTO(wfs_values) values = {0};
    WFS_AUTO(wfs_text) out = {0};
    WFS_TRY(wfs_values_open(&values, manifest, stored, error));
    if (json)
        return print_json(&values, stored, error);
    WFS_TRY(wfs_array_text(&out, &values, stored, error));
    return wfs_print(&out, error);
}

static int cat(const wfs_arguments *arguments, wfs_error *error)
{
    if (arguments->json + arguments->npy + arguments->values > 1)
        return wfs_wrong_usage(&wfs_command_cat, "cat takes one of --json, --npy and --values");
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = NULL;
    const wfs_manifest *manifest;
    WFS_TRY(wfs_open_readable(arguments, 0, &checkpoint, &manifest, error));
    const char *path = checkpoint->location.path;
    const char *name = arguments->paths[1];
    uint32_t found = wfs_table_get(&manifest->by_name, name, strlen(name));
    if (found == WFS_ABSENT)
        found = wfs_manifest_find_file(manifest, name, strlen(name));
    if (found == WFS_ABSENT || manifest->tensors[found].part_of)
        wfs_print_omissions(checkpoint);
    if (found == WFS_ABSENT)
        return wfs_fail(error, ENOENT, "%s: it has no tensor %s; `weightfsctl ls` lists them", path,
                        name);
    const wfs_manifest_tensor *stored = &manifest->tensors[found];
    bool as_values = arguments->json || arguments->values || isatty(STDOUT_FILENO);
    if (arguments->npy && as_values)
        return wfs_fail(error, EINVAL, "an .npy file is not for a terminal; redirect the output");
    if ((arguments->npy && !wfs_npy_serves_tensor(stored)) ||
        (as_values && !wfs_has_values(stored)))
        return wfs_fail(error, ENOTSUP,
                        "%s: tensor %s is %s, which has no decoder; redirect the output, "
                        "with no option, for its bytes",
                        path, name, stored->info.dtype);
    if (as_values)
        return print_values(manifest, stored, arguments->json, error);
    WFS_AUTO(wfs_layout) layout = {0};
    if (arguments->npy)
        WFS_TRY(wfs_npy_layout(manifest, stored, &layout, error));
    else
        WFS_TRY(wfs_manifest_place(manifest, stored, 0, stored->info.size, &layout, 0, error));
    return print_layout(&layout, error);
}

const wfs_command wfs_command_cat = {
    .name = "cat",
    .words = "PATH NAME",
    .least = 2,
    .most = 2,
    .expects = "a path and a tensor's name",
    .summary = "write a tensor's bytes; on a terminal, its values",
    .options =
        {
            {"values", "print the values, even into a file or a pipe"},
            {"npy", "write an .npy file"},
            {"json", "print JSON"},
        },
    .example = "cat --npy model.safetensors model.norm.weight >norm.npy",
    .run = cat,
};

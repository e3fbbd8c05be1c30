/* weightfsctl diff: compares two checkpoints by value, across formats and dtypes. */
#include <string.h>

#include "base/size.h"
#include "ctl/ahead.h"
#include "ctl/numeric/compare.h"
#include "ctl/numeric/input.h"
#include "ctl/output.h"

static const char *const verdicts[] = {
    [WFS_ONLY_IN_A] = "only_in_a",       [WFS_ONLY_IN_B] = "only_in_b", [WFS_OTHER_SHAPE] = "shape",
    [WFS_INCOMPARABLE] = "incomparable", [WFS_OTHER_VALUES] = "values", [WFS_OTHER_DTYPE] = "dtype",
};

static void add_side_json(wfs_json *json, const char *key, const wfs_manifest_tensor *stored)
{
    if (!stored) {
        wfs_json_null(json, key);
        return;
    }
    wfs_json_object(json, key);
    wfs_json_tensor_type(json, &stored->info);
    wfs_json_end(json);
}

static void add_difference_json(wfs_json *json, const wfs_difference *d)
{
    wfs_json_object(json, NULL);
    wfs_json_bytes(json, "name", d->name.bytes, d->name.length);
    wfs_json_string(json, "kind", verdicts[d->verdict]);
    add_side_json(json, "a", d->tensors[0]);
    add_side_json(json, "b", d->tensors[1]);
    if (d->verdict >= WFS_OTHER_VALUES) {
        wfs_json_real(json, "relative_l2", d->relative_l2);
        wfs_json_real(json, "largest_error", d->largest);
    } else {
        wfs_json_null(json, "relative_l2");
        wfs_json_null(json, "largest_error");
    }
    wfs_json_end(json);
}

static void add_json(wfs_text *out, const wfs_comparison *comparison, const wfs_input *a,
                     const wfs_input *b, bool complete)
{
    wfs_json json = {out};
    wfs_json_object(&json, NULL);
    wfs_json_number(&json, "equal", comparison->equal);
    wfs_json_bool(&json, "complete", complete);
    wfs_json_array(&json, "warnings");
    wfs_input_warn(a, &json);
    wfs_input_warn(b, &json);
    wfs_json_end(&json);
    wfs_json_array(&json, "differences");
    wfs_json_use_lines(&json);
    for (size_t i = 0; i < comparison->count; i++)
        add_difference_json(&json, &comparison->differences[i]);
    wfs_json_end(&json);
    wfs_json_finish(&json);
}

static void add_line(wfs_text *out, const wfs_difference *d)
{
    wfs_text_printable(out, d->name.bytes, d->name.length);
    if (d->verdict <= WFS_ONLY_IN_B) {
        wfs_text_printf(out, ": only in %s\n", d->verdict == WFS_ONLY_IN_A ? "A" : "B");
        return;
    }
    const wfs_tensor *a = &d->tensors[0]->info;
    const wfs_tensor *b = &d->tensors[1]->info;
    if (d->verdict == WFS_OTHER_SHAPE) {
        wfs_text_puts(out, ": shape ");
        wfs_text_shape(out, a->shape, a->rank);
        wfs_text_puts(out, " against ");
        wfs_text_shape(out, b->shape, b->rank);
    } else if (d->verdict == WFS_OTHER_VALUES) {
        wfs_text_printf(out, ": relative L2 %.3g, largest error %.3g", d->relative_l2, d->largest);
    } else if (d->verdict == WFS_OTHER_DTYPE) {
        wfs_text_puts(out, ": equal values");
    } else {
        wfs_text_puts(out, ": not the same bytes, and the values cannot be compared");
    }
    if (strcmp(a->dtype, b->dtype) != 0)
        wfs_text_printf(out, ", dtype %s against %s", a->dtype, b->dtype);
    wfs_text_puts(out, "\n");
}

/* Another dtype alone is worth a line, but is no difference in value. */
static size_t count_faults(const wfs_comparison *comparison)
{
    size_t faults = 0;
    for (size_t i = 0; i < comparison->count; i++)
        faults += comparison->differences[i].verdict != WFS_OTHER_DTYPE;
    return faults;
}

static void add_text(wfs_text *out, const wfs_comparison *comparison)
{
    size_t faults = count_faults(comparison);
    for (size_t i = 0; i < comparison->count; i++)
        add_line(out, &comparison->differences[i]);
    wfs_text_printf(out, "%zu equal in value, %zu different\n",
                    comparison->equal + comparison->count - faults, faults);
}

static int compare_files(wfs_source *const files[2], bool *same, wfs_error *error)
{
    uint64_t size = wfs_source_size(files[0]);
    WFS_AUTOFREE char *bytes = malloc(2 * WFS_MIB);
    if (!bytes)
        return wfs_fail_memory(error);
    *same = size == wfs_source_size(files[1]);
    WFS_AUTO(wfs_layout) ahead = {0};
    for (uint64_t at = 0; *same && at < size; at += WFS_TURN)
        for (size_t side = 0; side < 2; side++)
            if (wfs_source_has_high_latency(files[side]))
                WFS_TRY(wfs_layout_add(&ahead, ahead.length, files[side], NULL, at,
                                       wfs_min(WFS_TURN, size - at), error));
    WFS_TRY(wfs_ahead_start(&ahead, error));
    for (uint64_t at = 0; *same && at < size; at += WFS_MIB) {
        size_t length = wfs_min(size - at, WFS_MIB);
        WFS_TRY(wfs_source_read(files[0], at, bytes, length, error));
        WFS_TRY(wfs_source_read(files[1], at, bytes + WFS_MIB, length, error));
        *same = memcmp(bytes, bytes + WFS_MIB, length) == 0;
    }
    return 0;
}

/* What is not served cannot be compared, so it is known to be equal only if the files are. A
 * manifest made from a mount's tensor files has no format, and its sources say nothing of the rest.
 */
static int check_complete(const wfs_manifest *a, const wfs_manifest *b, bool *complete,
                          wfs_error *error)
{
    *complete = !a->omission_count && !b->omission_count;
    if (*complete || !a->format || !b->format || a->source_count != b->source_count)
        return 0;
    *complete = true;
    for (size_t i = 0; *complete && i < a->source_count; i++)
        WFS_TRY(compare_files((wfs_source *[]){a->sources[i], b->sources[i]}, complete, error));
    return 0;
}

static int diff(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_AUTO(wfs_input) a = {0};
    WFS_AUTO(wfs_input) b = {0};
    WFS_TRY(wfs_input_open(&a, arguments, 0, error));
    WFS_TRY(wfs_input_open(&b, arguments, 1, error));
    const wfs_manifest *manifests[2] = {a.shown, b.shown};

    WFS_AUTO(wfs_comparison) comparison = {0};
    WFS_AUTO(wfs_text) out = {0};
    bool complete;
    WFS_TRY(wfs_compare_manifests(&comparison, manifests, arguments->prefixes, error));
    WFS_TRY(check_complete(a.stored, b.stored, &complete, error));
    if (arguments->json) {
        add_json(&out, &comparison, &a, &b, complete);
    } else {
        wfs_input_warn(&a, NULL);
        wfs_input_warn(&b, NULL);
        add_text(&out, &comparison);
        if (!complete)
            wfs_text_puts(&out, "What is left out was not compared, and may differ.\n");
    }
    WFS_TRY(wfs_print(&out, error));
    return count_faults(&comparison) || !complete ? WFS_EXIT_FAULT : WFS_EXIT_FINE;
}

const wfs_command wfs_command_diff = {
    .name = "diff",
    .words = "PATH PATH",
    .least = 2,
    .most = 2,
    .expects = "two paths",
    .summary = "compare two checkpoints by value, worst tensor first",
    .options =
        {
            {"strip-prefix", "drop PREFIX from the names that start with it; may be repeated"},
            {"raw", "leave scales that are separate tensors unapplied"},
            {"json", "print JSON"},
        },
    .example = "diff --strip-prefix module. model.safetensors trained.pt",
    .run = diff,
};

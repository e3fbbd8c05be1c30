/* weightfsctl diff: compares two checkpoints by value, across formats and dtypes. */
#include <string.h>

#include "base/size.h"
#include "ctl/numeric/compare.h"
#include "ctl/numeric/input.h"
#include "ctl/output.h"

static const char *const verdicts[] = {
    [WFS_ONLY_IN_A] = "only_in_a",       [WFS_ONLY_IN_B] = "only_in_b", [WFS_OTHER_SHAPE] = "shape",
    [WFS_INCOMPARABLE] = "incomparable", [WFS_OTHER_VALUES] = "values", [WFS_OTHER_DTYPE] = "dtype",
};

static void add_side_json(wfs_text *out, const char *key, const wfs_manifest_tensor *stored)
{
    wfs_text_printf(out, ", \"%s\": %s", key, stored ? "{\"dtype\": " : "null");
    if (!stored)
        return;
    wfs_text_json_string(out, stored->info.dtype);
    wfs_text_puts(out, ", \"shape\": ");
    wfs_text_shape(out, stored->info.shape, stored->info.rank);
    wfs_text_puts(out, "}");
}

static void add_error_json(wfs_text *out, const char *key, const wfs_difference *d, double error)
{
    wfs_text_printf(out, ", \"%s\": ", key);
    if (d->verdict >= WFS_OTHER_VALUES)
        wfs_text_real(out, error, false);
    else
        wfs_text_puts(out, "null");
}

static void add_json(wfs_text *out, const wfs_comparison *comparison, const wfs_input *a,
                     const wfs_input *b, bool complete)
{
    wfs_text_printf(out, "{\"equal\": %zu, \"complete\": %s, \"warnings\": [", comparison->equal,
                    complete ? "true" : "false");
    wfs_input_warn(a, out);
    wfs_input_warn(b, out);
    wfs_text_puts(out, "], \"differences\": [");
    for (size_t i = 0; i < comparison->count; i++) {
        const wfs_difference *d = &comparison->differences[i];
        wfs_text_puts(out, i ? ",\n  {\"name\": " : "\n  {\"name\": ");
        wfs_text_json(out, d->name.bytes, d->name.length);
        wfs_text_printf(out, ", \"kind\": \"%s\"", verdicts[d->verdict]);
        add_side_json(out, "a", d->tensors[0]);
        add_side_json(out, "b", d->tensors[1]);
        add_error_json(out, "relative_l2", d, d->relative_l2);
        add_error_json(out, "largest_error", d, d->largest);
        wfs_text_puts(out, "}");
    }
    wfs_text_puts(out, comparison->count ? "\n]}\n" : "]}\n");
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
    } else {
        wfs_text_puts(out, d->verdict == WFS_OTHER_DTYPE
                               ? ": equal values"
                               : ": not the same bytes, and the values cannot be compared");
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

int wfs_command_diff(const wfs_arguments *arguments, wfs_error *error)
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
        wfs_text_puts(&out, complete ? "" : "What is left out was not compared, and may differ.\n");
    }
    WFS_TRY(wfs_print(&out, error));
    return count_faults(&comparison) || !complete ? WFS_EXIT_FAULT : WFS_EXIT_FINE;
}

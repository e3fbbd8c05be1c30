#include "ctl/numeric/compare.h"

#include <math.h>
#include <string.h>

#include "base/size.h"
#include "ctl/ahead.h"
#include "ctl/numeric/values.h"
#include "ctl/output.h"

typedef struct comparing {
    const wfs_manifest *const *manifests;
    wfs_slice *names[2]; /* of each tensor, without the prefixes */
    wfs_table by_name[2];
    wfs_values values[2];
    wfs_layout ahead;
    wfs_bar bar;
} comparing;

static void comparing_clear(comparing *c)
{
    for (size_t side = 0; side < 2; side++) {
        free(c->names[side]);
        wfs_table_clear(&c->by_name[side]);
        wfs_values_clear(&c->values[side]);
    }
    wfs_layout_clear(&c->ahead);
    wfs_bar_clear(&c->bar);
}

void wfs_comparison_clear(wfs_comparison *comparison)
{
    free(comparison->differences);
}

/* USED has a place for each of the COUNT prefixes. */
static wfs_slice strip(wfs_slice name, const char *const *prefixes, bool *used, size_t count)
{
    memset(used, 0, count);
    for (size_t i = 0; i < count;) {
        if (used[i] || !wfs_slice_starts(name, prefixes[i])) {
            i++;
            continue;
        }
        name = (wfs_slice){name.bytes + strlen(prefixes[i]), name.length - strlen(prefixes[i])};
        used[i] = true;
        i = 0;
    }
    return name;
}

static int name_tensors(comparing *c, size_t side, const char *const *prefixes, wfs_error *error)
{
    const wfs_manifest *manifest = c->manifests[side];
    size_t count = 0;
    while (prefixes[count])
        count++;
    WFS_AUTOFREE bool *used = calloc(count + 1, sizeof(bool));
    c->names[side] = calloc(manifest->tensor_count + 1, sizeof(wfs_slice));
    if (!used || !c->names[side])
        return wfs_fail_memory(error);
    for (uint32_t i = 0; i < manifest->tensor_count; i++) {
        wfs_slice whole = {manifest->tensors[i].info.name, manifest->tensors[i].info.name_length};
        wfs_slice rest = strip(whole, prefixes, used, count);
        bool is_free = wfs_table_get(&manifest->by_name, rest.bytes, rest.length) == WFS_ABSENT &&
                       wfs_table_get(&c->by_name[side], rest.bytes, rest.length) == WFS_ABSENT;
        wfs_slice name = c->names[side][i] = is_free ? rest : whole;
        if (!wfs_table_set(&c->by_name[side], name.bytes, name.length, i))
            return wfs_fail_memory(error);
    }
    return 0;
}

/* Adds numbers that are not NaN to an L2 norm, scaled so that no square overflows. */
static void add_to_norm(double *norm, double *largest, const double *numbers, size_t count)
{
    double scale = 0;
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        scale = fabs(numbers[i]) > scale ? fabs(numbers[i]) : scale;
    for (size_t i = 0; scale > 0 && i < count; i++)
        sum += (numbers[i] / scale) * (numbers[i] / scale);
    *norm = hypot(*norm, isinf(scale) ? scale : scale * sqrt(sum));
    *largest = fmax(*largest, scale);
}

/* Leaves the errors in B's window, and A's finite numbers in its own. NaN equals NaN, and is
 * infinitely far from anything else. */
static void subtract(wfs_values *a, wfs_values *b, bool is_complex)
{
    for (size_t i = 0; i < a->count; i++) {
        double x = a->numbers[i];
        double y = b->numbers[i];
        if (isfinite(x) && isfinite(y))
            b->numbers[i] = (y - x) + (b->remainders[i] - a->remainders[i]);
        else
            b->numbers[i] = x == y || (isnan(x) && isnan(y)) ? 0 : INFINITY;
        a->numbers[i] = isfinite(x) ? x : 0;
    }
    for (size_t i = 0; is_complex && i < b->count; i += 2) {
        b->numbers[i] = hypot(b->numbers[i], b->numbers[i + 1]);
        b->numbers[i + 1] = 0;
    }
}

static int open_side(comparing *c, const wfs_difference *d, size_t side, bool by_value,
                     wfs_error *error)
{
    wfs_manifest_tensor tensor = *d->tensors[side];
    if (!by_value)
        tensor.dtype = WFS_DTYPE_UNKNOWN;
    return wfs_values_open(&c->values[side], c->manifests[side], &tensor, error);
}

static int measure(comparing *c, wfs_difference *d, bool by_value, wfs_error *error)
{
    wfs_values *a = &c->values[0];
    wfs_values *b = &c->values[1];
    double norm = 0;
    double distance = 0;
    double unwanted = 0;
    WFS_TRY(open_side(c, d, 0, by_value, error));
    WFS_TRY(open_side(c, d, 1, by_value, error));
    do {
        WFS_TRY(wfs_values_next(a, error));
        WFS_TRY(wfs_values_next(b, error));
        subtract(a, b, by_value && wfs_dtype_is_complex(d->tensors[0]->dtype));
        add_to_norm(&norm, &unwanted, a->numbers, a->count);
        add_to_norm(&distance, &d->largest, b->numbers, b->count);
    } while (a->count);
    d->relative_l2 = distance == 0 || isinf(distance) ? distance : distance / norm;
    return 0;
}

static bool has_values(const wfs_manifest_tensor *tensor)
{
    return wfs_has_values(tensor) && !tensor->is_undecoded;
}

static bool have_same_shape(const wfs_tensor *a, const wfs_tensor *b)
{
    return a->rank == b->rank && memcmp(a->shape, b->shape, a->rank * sizeof(*a->shape)) == 0;
}

static int announce_pair(comparing *c, const wfs_manifest_tensor *const pair[2], wfs_error *error)
{
    uint64_t turns = wfs_divide_up(wfs_max(pair[0]->info.size, pair[1]->info.size), WFS_TURN);
    for (uint64_t i = 0; i < 2 * turns; i++) {
        size_t side = i % 2;
        uint64_t size = pair[side]->info.size;
        /* Most decoders can tell what they will read only for a whole tensor. */
        uint64_t step = pair[side]->decoder ? size : wfs_divide_up(size, turns);
        uint64_t start = wfs_min(i / 2 * step, size);
        WFS_TRY(wfs_ahead_add(&c->ahead, c->manifests[side], pair[side], start,
                              wfs_min(step, size - start), error));
    }
    return 0;
}

static int announce_pairs(comparing *c, wfs_error *error)
{
    for (size_t i = 0; i < c->manifests[0]->tensor_count; i++) {
        uint32_t other = wfs_table_get(&c->by_name[1], c->names[0][i].bytes, c->names[0][i].length);
        if (other == WFS_ABSENT)
            continue;
        const wfs_manifest_tensor *pair[] = {&c->manifests[0]->tensors[i],
                                             &c->manifests[1]->tensors[other]};
        if (have_same_shape(&pair[0]->info, &pair[1]->info))
            WFS_TRY(announce_pair(c, pair, error));
    }
    return wfs_ahead_start(&c->ahead, error);
}

static int judge(comparing *c, wfs_difference *d, wfs_error *error)
{
    const wfs_tensor *a = &d->tensors[0]->info;
    const wfs_tensor *b = &d->tensors[1]->info;
    bool same_dtype = strcmp(a->dtype, b->dtype) == 0;
    bool by_value =
        has_values(d->tensors[0]) && has_values(d->tensors[1]) &&
        wfs_dtype_is_complex(d->tensors[0]->dtype) == wfs_dtype_is_complex(d->tensors[1]->dtype);
    if (!have_same_shape(a, b)) {
        d->verdict = WFS_OTHER_SHAPE;
    } else if (!by_value && (!same_dtype || a->size != b->size)) {
        d->verdict = WFS_INCOMPARABLE;
    } else {
        WFS_TRY(measure(c, d, by_value, error));
        if (d->largest > 0)
            d->verdict = by_value ? WFS_OTHER_VALUES : WFS_INCOMPARABLE;
        else
            d->verdict = same_dtype ? WFS_EQUAL : WFS_OTHER_DTYPE;
    }
    return 0;
}

static int record(wfs_comparison *comparison, wfs_difference d, wfs_error *error)
{
    if (d.verdict == WFS_EQUAL)
        comparison->equal++;
    else if (!WFS_APPEND(comparison->differences, comparison->count, d))
        return wfs_fail_memory(error);
    return 0;
}

static int compare_differences(const void *left, const void *right)
{
    const wfs_difference *a = left;
    const wfs_difference *b = right;
    int order = wfs_compare(a->verdict, b->verdict);
    if (!order && a->verdict == WFS_OTHER_VALUES)
        order = (a->relative_l2 < b->relative_l2) - (a->relative_l2 > b->relative_l2);
    return order ? order : strverscmp(a->name.bytes, b->name.bytes);
}

int wfs_compare_manifests(wfs_comparison *comparison, const wfs_manifest *const manifests[2],
                          const char *const *prefixes, wfs_error *error)
{
    const wfs_manifest *a = manifests[0];
    const wfs_manifest *b = manifests[1];
    WFS_AUTO(comparing) c = {manifests};
    WFS_TRY(name_tensors(&c, 0, prefixes, error));
    WFS_TRY(name_tensors(&c, 1, prefixes, error));
    WFS_TRY(announce_pairs(&c, error));
    for (size_t i = 0; i < a->tensor_count; i++) {
        wfs_difference d = {c.names[0][i], {&a->tensors[i]}, WFS_ONLY_IN_A};
        uint32_t other = wfs_table_get(&c.by_name[1], d.name.bytes, d.name.length);
        if (a->tensors[i].info.size >= WFS_MIB)
            wfs_bar_draw(&c.bar, a->tensors[i].info.layout_offset, a->layout_size);
        if (other != WFS_ABSENT) {
            d.tensors[1] = &b->tensors[other];
            WFS_TRY(judge(&c, &d, error));
        }
        WFS_TRY(record(comparison, d, error));
    }
    for (size_t i = 0; i < b->tensor_count; i++) {
        wfs_difference d = {c.names[1][i], {NULL, &b->tensors[i]}, WFS_ONLY_IN_B};
        if (!wfs_table_key(&c.by_name[0], d.name.bytes, d.name.length))
            WFS_TRY(record(comparison, d, error));
    }
    if (comparison->count)
        qsort(comparison->differences, comparison->count, sizeof(wfs_difference),
              compare_differences);
    return 0;
}

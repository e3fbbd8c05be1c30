#include "ctl/numeric/array_text.h"

#include <math.h>
#include <string.h>

#include "ctl/numeric/number_text.h"

/* NumPy's defaults. */
#define THRESHOLD 1000
#define EDGE 3
#define LINE_WIDTH 75
/* Many short dimensions leave nothing to leave out. */
#define MAX_SHOWN 1000000

typedef struct printing {
    const wfs_manifest_tensor *stored;
    bool is_summary;
    size_t width;    /* numbers in an element */
    double *numbers; /* of the elements that are shown */
    size_t count;
    wfs_text integers; /* those, each ended by a NUL */
    size_t widest_integer;
    wfs_column columns[2];
    size_t next; /* to be printed: in `numbers` or in `integers` */
    wfs_text word;
} printing;

static void printing_clear(printing *p)
{
    free(p->numbers);
    wfs_text_clear(&p->integers);
    wfs_text_clear(&p->word);
}

static bool is_left_out(const printing *p, uint64_t index, uint64_t length)
{
    return p->is_summary && length > 2 * EDGE && index == EDGE;
}

static int read_element(printing *p, wfs_values *values, uint64_t index, wfs_error *error)
{
    if (p->count / p->width == MAX_SHOWN)
        return wfs_fail(error, E2BIG,
                        "%s: more values to print than the limit of %d; use --npy or --json",
                        p->stored->info.name, MAX_SHOWN);
    wfs_values_seek(values, index * p->width);
    WFS_TRY(wfs_values_read(values, p->width, error));
    size_t before = p->integers.length;
    if (wfs_values_integer(values, 0, &p->integers)) {
        p->widest_integer = wfs_max(p->widest_integer, p->integers.length - before);
        wfs_text_add(&p->integers, "", 1);
    }
    for (size_t i = 0; i < p->width; i++)
        if (p->integers.failed || !WFS_APPEND(p->numbers, p->count, values->numbers[i]))
            return wfs_fail_memory(error);
    return 0;
}

static int read_shown(printing *p, wfs_values *values, size_t axis, uint64_t index,
                      wfs_error *error)
{
    if (axis == p->stored->info.rank)
        return read_element(p, values, index, error);
    uint64_t length = p->stored->info.shape[axis];
    for (uint64_t i = 0; i < length; i++) {
        i = is_left_out(p, i, length) ? length - EDGE : i;
        WFS_TRY(read_shown(p, values, axis + 1, index * length + i, error));
    }
    return 0;
}

static void trim(wfs_text *text)
{
    while (text->length && text->data[text->length - 1] == ' ')
        text->length--;
}

static void make_word(printing *p)
{
    wfs_text *word = &p->word;
    wfs_text_reset(word);
    if (p->stored->dtype == WFS_DTYPE_BOOL) {
        /* In an array, it is as wide as False. */
        const char *true_word = p->stored->info.rank ? " True" : "True";
        wfs_text_puts(word, p->numbers[p->next++] ? true_word : "False");
    } else if (p->integers.length) {
        wfs_text_printf(word, "%*s", (int)p->widest_integer, p->integers.data + p->next);
        p->next += strlen(p->integers.data + p->next) + 1;
    } else {
        for (size_t i = 0; i < p->width; i++)
            wfs_column_add(word, &p->columns[i], p->numbers[p->next++]);
    }
    size_t padded = word->length;
    if (p->width == 2) {
        trim(word);
        wfs_text_printf(word, "j%*s", (int)(padded - word->length), "");
    }
}

static void add_row(wfs_text *out, printing *p, size_t axis)
{
    uint64_t length = p->stored->info.shape[axis];
    size_t indent = axis + 1;
    size_t column = indent;
    for (uint64_t i = 0; i < length; i++) {
        if (is_left_out(p, i, length)) {
            wfs_text_reset(&p->word);
            wfs_text_puts(&p->word, "...");
            i = length - EDGE - 1;
        } else {
            make_word(p);
        }
        if (column > indent && column + p->word.length + indent > LINE_WIDTH) {
            trim(out);
            wfs_text_printf(out, "\n%*s", (int)indent, "");
            column = indent;
        }
        wfs_text_printf(out, "%s%s", p->word.failed ? "" : p->word.data, i + 1 < length ? " " : "");
        out->failed |= p->word.failed;
        column += p->word.length + 1;
    }
}

static void add_axis(wfs_text *out, printing *p, size_t axis)
{
    size_t rank = p->stored->info.rank;
    uint64_t length = p->stored->info.shape[axis];
    wfs_text_puts(out, "[");
    if (axis + 1 == rank)
        add_row(out, p, axis);
    for (uint64_t i = 0; axis + 1 < rank && i < length; i++) {
        for (size_t line = axis + 1; i && line < rank; line++)
            wfs_text_puts(out, "\n");
        wfs_text_printf(out, "%*s", i ? (int)axis + 1 : 0, "");
        if (is_left_out(p, i, length)) {
            wfs_text_puts(out, "...");
            i = length - EDGE - 1;
        } else {
            add_axis(out, p, axis + 1);
        }
    }
    wfs_text_puts(out, "]");
}

static void add_scalar(wfs_text *out, printing *p, wfs_dtype dtype)
{
    const double *parts = p->numbers;
    if (p->integers.length) {
        make_word(p);
        wfs_text_add(out, p->word.data, p->word.length);
    } else if (p->width == 1) {
        wfs_scalar_text(out, dtype, parts[0], false);
    } else {
        bool has_real = parts[0] != 0 || signbit(parts[0]);
        wfs_text_puts(out, has_real ? "(" : "");
        if (has_real)
            wfs_scalar_text(out, dtype, parts[0], true);
        wfs_text_puts(out, has_real && (isnan(parts[1]) || !signbit(parts[1])) ? "+" : "");
        wfs_scalar_text(out, dtype, parts[1], true);
        wfs_text_puts(out, has_real ? "j)" : "j");
    }
}

int wfs_array_text(wfs_text *out, wfs_values *values, const wfs_manifest_tensor *stored,
                   wfs_error *error)
{
    WFS_AUTO(printing) p = {stored, .width = wfs_dtype_is_complex(stored->dtype) ? 2 : 1};
    uint64_t elements = wfs_values_count(stored) / p.width;
    p.is_summary = elements > THRESHOLD;
    if (!elements) {
        wfs_text_puts(out, "[]\n");
        return 0;
    }
    WFS_TRY(read_shown(&p, values, 0, 0, error));
    wfs_dtype dtype = stored->dtype == WFS_DTYPE_F16 ? WFS_DTYPE_F16 : values->dtype;
    for (size_t i = 0; !p.integers.length && i < p.width; i++)
        p.columns[i] = wfs_column_for(dtype, i == 1, p.numbers + i, p.count / p.width, p.width);
    if (stored->info.rank)
        add_axis(out, &p, 0);
    else
        add_scalar(out, &p, dtype);
    wfs_text_puts(out, "\n");
    return 0;
}

/* weightfsctl stats: the range, the moments and the oddities of each tensor's values. */
#include <math.h>

#include "base/glob.h"
#include "ctl/numeric/input.h"
#include "ctl/numeric/summary.h"
#include "ctl/output.h"

typedef struct listing {
    const wfs_arguments *arguments;
    wfs_glob glob;
    wfs_text out;
    wfs_json json; /* writes to that */
    size_t count;
} listing;

static void listing_clear(listing *self)
{
    wfs_text_clear(&self->out);
}

/* A name with brackets in it matches itself too. */
static bool is_wanted(const void *context, const wfs_tensor *tensor)
{
    const listing *self = context;
    const char *pattern = self->arguments->paths[1];
    wfs_slice name = {tensor->name, tensor->name_length};
    return !pattern || wfs_slice_is(name, pattern) || wfs_glob_match(&self->glob, name, NULL);
}

static const char *const figure_names[] = {"min", "max", "mean", "std"};

static double figure(const wfs_summary *s, size_t which)
{
    const double figures[] = {s->least, s->greatest, (double)s->mean,
                              (double)sqrtl(s->squares / (long double)s->finite)};
    return figures[which];
}

/* S is NULL for a tensor that has no decoder. */
static void add_json(wfs_json *json, const wfs_tensor *tensor, const wfs_summary *s)
{
    wfs_json_tensor(json, tensor);
    for (size_t i = 0; i < WFS_COUNT(figure_names); i++) {
        if (s && s->finite)
            wfs_json_real(json, figure_names[i], figure(s, i));
        else
            wfs_json_null(json, figure_names[i]);
    }
    if (s) {
        wfs_json_number(json, "zeros", s->zeros);
        wfs_json_number(json, "nan", s->nans);
        wfs_json_number(json, "infinite", s->infinities);
        wfs_json_numbers(json, "histogram", s->bins, WFS_BINS);
    } else {
        wfs_json_null(json, "zeros");
        wfs_json_null(json, "nan");
        wfs_json_null(json, "infinite");
        wfs_json_null(json, "histogram");
    }
    wfs_json_end(json);
}

/* A bin that is not empty always shows. */
static void add_histogram(wfs_text *out, const wfs_summary *s)
{
    static const char *const bars[] = {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    uint64_t fullest = 1;
    for (size_t i = 0; i < WFS_BINS; i++)
        fullest = wfs_max(fullest, s->bins[i]);
    for (size_t i = 0; i < WFS_BINS; i++)
        wfs_text_puts(out, bars[(size_t)ceil((double)s->bins[i] / (double)fullest * 8)]);
}

static void add_text(wfs_text *out, const wfs_tensor *tensor, const wfs_summary *s)
{
    for (size_t i = 0; i < WFS_COUNT(figure_names); i++) {
        if (s && s->finite)
            wfs_text_printf(out, "%10.4g ", figure(s, i));
        else
            wfs_text_printf(out, "%10s ", "-");
    }
    if (s) {
        wfs_text_printf(out, "%9ju %5ju %5ju ", (uintmax_t)s->zeros, (uintmax_t)s->nans,
                        (uintmax_t)s->infinities);
        add_histogram(out, s);
    } else {
        wfs_text_printf(out, "%9s %5s %5s %-*s", "-", "-", "-", WFS_BINS, "no decoder");
    }
    wfs_text_puts(out, " ");
    wfs_text_printable(out, tensor->name, tensor->name_length);
    wfs_text_puts(out, "\n");
}

static int take(void *context, const wfs_manifest_tensor *stored, const wfs_summary *summary,
                wfs_error *error)
{
    listing *self = context;
    wfs_text *out = &self->out;
    if (self->arguments->json) {
        add_json(&self->json, &stored->info, summary);
    } else {
        if (!self->count)
            wfs_text_printf(out, "%10s %10s %10s %10s %9s %5s %5s %-*s name\n", "min", "max",
                            "mean", "std", "zeros", "nan", "inf", WFS_BINS, "histogram");
        add_text(out, &stored->info, summary);
    }
    self->count++;
    return wfs_print(out, error);
}

static void start_json(listing *self, const wfs_input *input)
{
    wfs_json *json = &self->json;
    json->out = &self->out;
    wfs_json_object(json, NULL);
    wfs_json_array(json, "warnings");
    wfs_input_warn(input, json);
    wfs_json_end(json);
    wfs_json_array(json, "tensors");
    wfs_json_use_lines(json);
}

static int show_stats(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_AUTO(wfs_input) input = {0};
    WFS_AUTO(listing) self = {arguments};
    if (arguments->paths[1] && !wfs_glob_parse(&self.glob, wfs_slice_of(arguments->paths[1])))
        return wfs_fail(error, EINVAL, "%s: more stars than the limit of %d", arguments->paths[1],
                        WFS_MAX_STARS);
    WFS_TRY(wfs_input_open(&input, arguments, 0, error));
    if (arguments->json)
        start_json(&self, &input);
    else
        wfs_input_warn(&input, NULL);
    WFS_TRY(
        wfs_summarise(&(wfs_summary_request){input.shown, is_wanted, take, &self, true}, error));
    if (!self.count && arguments->paths[1])
        return wfs_fail(error, ENOENT, "%s: no tensor's name matches %s",
                        input.checkpoint->location.path, arguments->paths[1]);
    if (arguments->json) {
        wfs_json_end(&self.json);
        wfs_json_finish(&self.json);
    }
    return wfs_print(&self.out, error);
}

const wfs_command wfs_command_stats = {
    .name = "stats",
    .words = "PATH [GLOB]",
    .least = 1,
    .most = 2,
    .expects = "a path and at most one pattern",
    .summary = "show each tensor's range, mean, deviation, zeros, NaN and histogram",
    .options =
        {
            {"raw", "leave scales that are separate tensors unapplied"},
            {"json", "print JSON"},
        },
    .example = "stats model.safetensors '*.mlp.*'",
    .run = show_stats,
};

#include "ctl/finite.h"

#include <math.h>

#include "base/size.h"
#include "ctl/output.h"
#include "ctl/values.h"

void wfs_survey_clear(wfs_survey *survey)
{
    wfs_manifest_unref(survey->manifest);
    free(survey->flaws);
}

static int count_flaws(wfs_values *values, wfs_flaw *flaw, wfs_error *error)
{
    do {
        WFS_TRY(wfs_values_next(values, error));
        for (size_t i = 0; i < values->count; i++) {
            if (!isfinite(values->numbers[i]))
                ++*(isnan(values->numbers[i]) ? &flaw->nans : &flaw->infinities);
        }
    } while (values->count);
    return 0;
}

int wfs_survey_values(wfs_survey *survey, const wfs_manifest *manifest, wfs_error *error)
{
    WFS_AUTO(wfs_values) values = {0};
    WFS_AUTO(wfs_bar) bar = {0};
    survey->manifest = wfs_manifest_ref((wfs_manifest *)manifest);
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        wfs_flaw flaw = {&stored->info};
        if (stored->info.size >= WFS_MIB)
            wfs_bar_draw(&bar, stored->info.layout_offset, manifest->layout_size);
        WFS_TRY(wfs_values_open(&values, manifest, stored, error));
        WFS_TRY(count_flaws(&values, &flaw, error));
        survey->unchecked += !wfs_has_values(stored);
        if ((flaw.nans || flaw.infinities) && !WFS_APPEND(survey->flaws, survey->count, flaw))
            return wfs_fail_memory(error);
    }
    return 0;
}

void wfs_survey_text(wfs_text *out, const wfs_survey *survey)
{
    for (size_t i = 0; i < survey->count; i++) {
        const wfs_flaw *flaw = &survey->flaws[i];
        wfs_text_puts(out, "  ");
        wfs_text_printable(out, flaw->tensor->name, flaw->tensor->name_length);
        wfs_text_printf(out, ": %ju NaN, %ju infinite\n", (uintmax_t)flaw->nans,
                        (uintmax_t)flaw->infinities);
    }
    if (survey->unchecked)
        wfs_text_printf(out,
                        "  warning: tensors without a decoder, whose values are unchecked: %zu\n",
                        survey->unchecked);
}

void wfs_survey_json(wfs_text *out, const wfs_survey *survey)
{
    wfs_text_printf(out, ", \"unchecked\": %zu, \"not_finite\": [", survey->unchecked);
    for (size_t i = 0; i < survey->count; i++) {
        const wfs_flaw *flaw = &survey->flaws[i];
        wfs_text_puts(out, i ? ", {\"name\": " : "{\"name\": ");
        wfs_text_json(out, flaw->tensor->name, flaw->tensor->name_length);
        wfs_text_printf(out, ", \"nan\": %ju, \"infinite\": %ju}", (uintmax_t)flaw->nans,
                        (uintmax_t)flaw->infinities);
    }
    wfs_text_puts(out, "]");
}

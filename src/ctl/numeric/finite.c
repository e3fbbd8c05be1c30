#include "ctl/numeric/finite.h"

#include "base/size.h"
#include "ctl/numeric/summary.h"
#include "ctl/output.h"

void wfs_survey_clear(wfs_survey *survey)
{
    wfs_manifest_unref(survey->manifest);
    free(survey->flaws);
}

static int take(void *context, const wfs_manifest_tensor *stored, const wfs_summary *summary,
                wfs_error *error)
{
    wfs_survey *survey = context;
    survey->unchecked += !summary;
    if (!summary || (!summary->nans && !summary->infinities))
        return 0;
    wfs_flaw flaw = {&stored->info, summary->nans, summary->infinities};
    return WFS_APPEND(survey->flaws, survey->count, flaw) ? 0 : wfs_fail_memory(error);
}

int wfs_survey_values(wfs_survey *survey, const wfs_manifest *manifest, wfs_error *error)
{
    survey->manifest = wfs_manifest_ref((wfs_manifest *)manifest);
    return wfs_summarise(&(wfs_summary_request){manifest, .take = take, .context = survey}, error);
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

void wfs_survey_describe(wfs_json *json, const wfs_survey *survey)
{
    wfs_json_number(json, "unchecked", survey->unchecked);
    wfs_json_array(json, "not_finite");
    for (size_t i = 0; i < survey->count; i++) {
        const wfs_flaw *flaw = &survey->flaws[i];
        wfs_json_object(json, NULL);
        wfs_json_bytes(json, "name", flaw->tensor->name, flaw->tensor->name_length);
        wfs_json_number(json, "nan", flaw->nans);
        wfs_json_number(json, "infinite", flaw->infinities);
        wfs_json_end(json);
    }
    wfs_json_end(json);
}

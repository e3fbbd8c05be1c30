/* Looks for NaN and infinity in a checkpoint's values, for check --values. */
#pragma once

#include "base/json.h"
#include "format/manifest.h"

typedef struct wfs_flaw {
    const wfs_tensor *tensor;
    uint64_t nans;
    uint64_t infinities;
} wfs_flaw;

/* Holds a reference to the manifest that its flaws point into. Zero is an empty survey. */
typedef struct wfs_survey {
    wfs_manifest *manifest;
    wfs_flaw *flaws;
    size_t count;
    size_t unchecked; /* tensors that were read but have no decoder */
} wfs_survey;

void wfs_survey_clear(wfs_survey *survey);
/* Reads every byte of MANIFEST. */
int wfs_survey_values(wfs_survey *survey, const wfs_manifest *manifest, wfs_error *error);
/* Appends indented lines. */
void wfs_survey_text(wfs_text *out, const wfs_survey *survey);
/* Adds members to the open object. */
void wfs_survey_describe(wfs_json *json, const wfs_survey *survey);

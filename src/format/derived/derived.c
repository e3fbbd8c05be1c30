/* Reads X.derive.json: applies its steps to the checkpoints that it adds. */
#include "format/derived/dequantize.h"
#include "format/derived/effort.h"
#include "format/derived/lora/merge.h"
#include "format/derived/steps.h"
#include "format/files/file_name.h"
#include "format/gguf/types.h"
#include "format/gguf/usable.h"
#include "format/parse.h"
#include "format/reader.h"
#include "format/writer.h"

/* What a derivation shares with those that it adds, so that each checkpoint is parsed once. */
typedef struct family {
    wfs_pool *pool; /* of the outermost one's manifest. It takes over those of the others. */
    struct parsed {
        const wfs_fileset *fileset;
        wfs_manifest *manifest;
    } * parsed;
    size_t count;
    uint64_t held; /* bytes that those have outside the pool */
    wfs_effort effort;
} family;

static void family_clear(family *f)
{
    for (size_t i = 0; i < f->count; i++)
        wfs_manifest_unref(f->parsed[i].manifest);
    free(f->parsed);
}

/* A checkpoint that this derivation has added, and the number that its sources start at. */
typedef struct input {
    const wfs_manifest *manifest;
    uint32_t first;
} input;

typedef struct deriving {
    wfs_builder *builder;
    family *family;
    const wfs_writer *writer; /* or NULL */
    wfs_edit_state edit;
    wfs_plan plan;
    size_t added;
    input *inputs;
    size_t input_count;
    /* The checkpoint whose word for its file type stands, or NULL. */
    const wfs_manifest *file_type_from;
    wfs_text name;
} deriving;

static void deriving_clear(deriving *d)
{
    wfs_edit_state_clear(&d->edit);
    wfs_plan_clear(&d->plan);
    free(d->inputs);
    wfs_text_clear(&d->name);
}

static uint64_t held_outside_pool(const wfs_manifest *manifest)
{
    return manifest->tensor_count * sizeof(*manifest->tensors) +
           manifest->metadata_count * sizeof(*manifest->metadata) +
           manifest->source_count * sizeof(wfs_source *);
}

static int check_effort(const deriving *d, uint64_t visits_to_come, wfs_error *error)
{
    const family *f = d->family;
    const wfs_pool *own = &d->builder->manifest->pool;
    uint64_t memory = f->held + f->pool->size + (own == f->pool ? 0 : own->size);
    return wfs_effort_check(&f->effort, visits_to_come, memory, error);
}

static int derive(wfs_builder *builder, family *f, wfs_error *error);

/* Only as far as adding it needs. The outermost fileset has its files too, and vouches for them. */
static wfs_manifest *parse_nested(const wfs_fileset *fileset, family *f, wfs_error *error)
{
    WFS_AUTOPTR(wfs_source) source = wfs_dirent_source(fileset->directory, fileset->files, error);
    if (!source)
        return NULL;
    WFS_AUTO(wfs_builder) builder = {
        .manifest = wfs_manifest_new(fileset->version), .fileset = fileset, .source = source};
    if (!builder.manifest)
        return wfs_fail_memory_null(error);
    builder.manifest->format = wfs_derived_reader.format;
    if (wfs_source_hold(source, error) < 0)
        return NULL;
    int result = derive(&builder, f, error);
    wfs_source_release(source);
    return result < 0 ? NULL : WFS_STEAL(builder.manifest);
}

/* The result is the family's. */
static const wfs_manifest *parse_once(family *f, const wfs_fileset *fileset, wfs_error *error)
{
    for (size_t i = 0; i < f->count; i++) {
        const wfs_fileset *known = f->parsed[i].fileset;
        if (known->version == fileset->version && wfs_fileset_equal(known, fileset))
            return f->parsed[i].manifest;
    }
    WFS_AUTOPTR(wfs_manifest) manifest =
        fileset->is_derived ? parse_nested(fileset, f, error) : wfs_fileset_parse(fileset, error);
    if (!manifest)
        return NULL;
    if (!WFS_APPEND(f->parsed, f->count, (struct parsed){fileset, manifest}))
        return wfs_fail_memory_null(error);
    wfs_pool_absorb(f->pool, &manifest->pool);
    f->held += held_outside_pool(manifest);
    return WFS_STEAL(manifest);
}

/* Sets FIRST to the number that the sources of MEMBER start at. */
static int take_input(deriving *d, const wfs_manifest *member, uint32_t *first, wfs_error *error)
{
    for (size_t i = 0; i < d->input_count; i++) {
        if (d->inputs[i].manifest == member) {
            *first = d->inputs[i].first;
            return 0;
        }
    }
    WFS_TRY(wfs_edit_take_sources(&d->edit, member, first, error));
    for (size_t i = 0; i < member->omission_count; i++)
        WFS_TRY(wfs_manifest_omit(d->builder->manifest, error, "%s", member->omissions[i]));
    if (!WFS_APPEND(d->inputs, d->input_count, (input){member, *first}))
        return wfs_fail_memory(error);
    return 0;
}

static int check_metadatum(const deriving *d, const wfs_metadatum *datum, wfs_error *error)
{
    const char *why =
        d->writer && d->writer->refuses_metadatum ? d->writer->refuses_metadatum(datum) : NULL;
    return why ? wfs_fail(error, EIO, "metadata key %s: %s", datum->key, why) : 0;
}

static int take_metadata(deriving *d, const wfs_manifest *member, uint32_t first, wfs_error *error)
{
    /* transformers wants to be told the format. */
    if (d->writer == &wfs_safetensors_writer && member->format != wfs_safetensors_reader.format)
        WFS_TRY(wfs_builder_metadata(d->builder, wfs_slice_of("format"), "\"pt\"", error));
    for (size_t i = 0; i < member->metadata_count; i++) {
        wfs_metadatum datum = member->metadata[i];
        datum.typed.source += first;
        d->family->effort.visits++;
        wfs_glob_meter_add(&d->family->effort.matching, datum.key_length);
        if (member->shard_count > 1 && wfs_gguf_is_split_key(datum.key))
            continue;
        if (wfs_builder_find_metadatum(d->builder, (wfs_slice){datum.key, datum.key_length}))
            continue;
        WFS_TRY(check_metadatum(d, &datum, error));
        WFS_TRY(wfs_builder_metadatum(d->builder, datum, error));
        if (datum.typed.is_typed && strcmp(datum.key, WFS_GGUF_FILE_TYPE_KEY) == 0)
            d->file_type_from = member;
    }
    return 0;
}

/* Sets TERM to the checkpoint of the step's path number WHICH. Each is taken once, in order. */
static int take_next(deriving *d, const wfs_step *step, size_t which, wfs_term *term,
                     wfs_error *error)
{
    const wfs_fileset *fileset = d->builder->fileset;
    if (d->added == fileset->member_count)
        return wfs_fail(error, ESTALE, "%s: it has changed", wfs_source_path(d->builder->source));
    const wfs_manifest *member = parse_once(d->family, fileset->members[d->added++], error);
    if (!member)
        return wfs_fail_with(error, error);
    *term = (wfs_term){member, 0, wfs_step_path(step, which), wfs_step_weight(step, which)};
    return take_input(d, member, &term->first, error);
}

static int average(deriving *d, const wfs_step *step, wfs_error *error)
{
    size_t count = wfs_step_path_count(step);
    WFS_AUTOFREE wfs_term *terms = calloc(count, sizeof(*terms));
    if (!terms)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < count; i++)
        WFS_TRY(take_next(d, step, i, &terms[i], error));
    WFS_TRY(wfs_edit_average(&d->plan, terms, count, &d->family->effort.visits));
    return take_metadata(d, terms->manifest, terms->first, error);
}

static int merge(deriving *d, const wfs_step *step, wfs_error *error)
{
    wfs_term adapter;
    WFS_TRY(take_next(d, step, 0, &adapter, error));
    return wfs_edit_merge(&d->plan, &adapter, d->builder->fileset->members[d->added - 1],
                          &d->family->effort.visits);
}

static int add(deriving *d, const wfs_step *step, size_t *matched, wfs_error *error)
{
    wfs_term term;
    WFS_TRY(take_next(d, step, 0, &term, error));
    const wfs_manifest *member = term.manifest;
    uint32_t first = term.first;
    for (size_t i = 0; i < member->tensor_count; i++) {
        const wfs_tensor *info = &member->tensors[i].info;
        if (!step->pattern)
            wfs_glob_meter_add(&d->family->effort.matching, info->name_length);
        else if (!wfs_glob_match(&step->glob, (wfs_slice){info->name, info->name_length}, NULL))
            continue;
        WFS_TRY(wfs_edit_put(&d->edit, member, i, first, error));
        ++*matched;
    }
    d->family->effort.visits += member->tensor_count;
    return d->added == 1 || !step->pattern ? take_metadata(d, member, first, error) : 0;
}

static int cast(deriving *d, wfs_item *item, wfs_dtype dtype, wfs_error *error)
{
    wfs_manifest_tensor *stored = &item->stored;
    bool is_blocks = wfs_dtype_describe(stored->dtype)->block_elements > 1;
    if (is_blocks || !stored->dtype || wfs_dtype_is_complex(stored->dtype))
        return wfs_fail(error, EIO, "tensor %s is %s, which cannot be cast%s", stored->info.name,
                        stored->info.dtype, is_blocks ? "; dequantize it" : "");
    if (!wfs_dtype_widens(stored->dtype) && stored->dtype != WFS_DTYPE_F32 &&
        stored->dtype != WFS_DTYPE_F64)
        return 0;
    item->step = d->edit.step;
    if (wfs_edit_cast(&d->edit, stored, dtype, error) == 0)
        return 0;
    return wfs_fail(error, error->code, "tensor %s: %s", stored->info.name, error->message);
}

static bool is_spared(const deriving *d, const wfs_item *item, wfs_dtype dtype)
{
    return d->writer == &wfs_gguf_writer && dtype != WFS_DTYPE_F32 &&
           item->stored.dtype == WFS_DTYPE_F32 && wfs_gguf_keeps_float32(&item->stored);
}

/* In a GGUF, a pattern that also takes in matrices is not meant for the norms and their like. */
static int cast_all(deriving *d, wfs_dtype dtype, wfs_item **items, size_t count, wfs_error *error)
{
    size_t spared = 0;
    for (size_t i = 0; i < count; i++)
        spared += is_spared(d, items[i], dtype);
    if (spared == count)
        spared = 0;
    for (size_t i = 0; i < count; i++)
        if (!spared || !is_spared(d, items[i], dtype))
            WFS_TRY(cast(d, items[i], dtype, error));
    if (spared)
        wfs_builder_warn(d->builder,
                         "step %u: norms and other small tensors stay F32, as llama.cpp needs: %zu",
                         d->edit.step + 1, spared);
    return 0;
}

/* All at once, so that one may take the name that another gives up. */
static int rename_all(deriving *d, const wfs_step *step, wfs_item **items, size_t count,
                      wfs_error *error)
{
    for (size_t i = 0; i < count; i++) {
        wfs_slice captures[WFS_MAX_STARS];
        /* It has matched before, so only the meter can say no. */
        if (!wfs_glob_match(&step->glob, wfs_item_name(items[i]), captures))
            return check_effort(d, 0, error);
        wfs_text_reset(&d->name);
        wfs_glob_fill(&d->name, &step->new_name, captures);
        WFS_TRY(d->name.failed
                    ? wfs_fail_memory(error)
                    : wfs_edit_restore(&d->edit, items[i],
                                       (wfs_slice){d->name.data, d->name.length}, error));
        WFS_TRY(check_effort(d, 0, error));
        if (d->writer && d->writer->refuses_name &&
            d->writer->refuses_name(wfs_item_name(items[i])))
            items[i]->step = d->edit.step;
    }
    return 0;
}

static int edit(deriving *d, const wfs_step *step, size_t *matched, wfs_error *error)
{
    WFS_AUTOFREE wfs_item **items = NULL;
    for (wfs_item *item = d->edit.items; item && item < d->edit.items + d->edit.count; item++) {
        /* Whether `dequantize` removes a marker or leaves it need not concern the edit. */
        bool is_due = !item->is_gone || (item->is_absorbed && step->kind == WFS_STEP_DROP);
        if (!is_due || !wfs_glob_match(&step->glob, wfs_item_name(item), NULL))
            continue;
        if (!wfs_grow(&items, *matched, sizeof(wfs_item *)))
            return wfs_fail_memory(error);
        items[(*matched)++] = item;
        if (step->kind != WFS_STEP_CAST)
            wfs_edit_drop(&d->edit, item);
    }
    if (step->kind == WFS_STEP_CAST)
        return cast_all(d, step->dtype, items, *matched, error);
    return step->kind == WFS_STEP_RENAME ? rename_all(d, step, items, *matched, error) : 0;
}

static int set_metadatum(deriving *d, const char *key, const json_t *value, wfs_error *error)
{
    wfs_builder *builder = d->builder;
    wfs_metadatum *old = wfs_builder_find_metadatum(builder, wfs_slice_of(key));
    if (strcmp(key, WFS_GGUF_FILE_TYPE_KEY) == 0)
        d->file_type_from = NULL;
    if (json_is_null(value) && !old)
        wfs_builder_warn(builder, "step %u: there is no metadata key %s to remove",
                         d->edit.step + 1, key);
    if (json_is_null(value) && old)
        wfs_builder_remove_metadatum(builder, old);
    if (json_is_null(value))
        return 0;
    if (d->writer == &wfs_gguf_writer && wfs_gguf_is_split_key(key))
        return wfs_fail(error, EIO, "metadata key %s: the result is one file, and no split", key);
    WFS_AUTOFREE char *json = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    WFS_AUTO(wfs_text) safe = {0};
    wfs_json_add_dumped(&safe, json);
    wfs_metadatum datum = old ? *old : (wfs_metadatum){key, strlen(key)};
    datum.typed.length = 0;
    if (!json || safe.failed ||
        !(datum.json = wfs_pool_string(&builder->manifest->pool, safe.data)))
        return wfs_fail_memory(error);
    WFS_TRY(check_metadatum(d, &datum, error));
    if (old)
        *old = datum;
    return old ? 0 : wfs_builder_metadatum(builder, datum, error);
}

static bool visits_all(const wfs_step *step)
{
    return step->kind != WFS_STEP_ADD && step->pattern;
}

/* SWEEPS is the number of steps after this one that visit all the tensors. */
static int take_step(deriving *d, const wfs_step *step, size_t sweeps, wfs_error *error)
{
    size_t matched = 0;
    const char *key;
    const json_t *value;
    json_object_foreach(step->metadata, key, value) WFS_TRY(set_metadatum(d, key, value, error));
    if (step->kind == WFS_STEP_ADD)
        WFS_TRY(add(d, step, &matched, error));
    else if (step->kind == WFS_STEP_AVERAGE)
        WFS_TRY(average(d, step, error));
    else if (step->kind == WFS_STEP_MERGE)
        WFS_TRY(merge(d, step, error));
    else if (step->kind == WFS_STEP_DEQUANTIZE)
        WFS_TRY(wfs_edit_dequantize(&d->plan, &step->glob, step->dtype, &matched,
                                    &d->family->effort.visits));
    else if (step->pattern)
        WFS_TRY(edit(d, step, &matched, error));
    if (visits_all(step))
        d->family->effort.visits += d->edit.count;
    WFS_TRY(check_effort(d, (uint64_t)sweeps * d->edit.count, error));
    if (step->pattern && !matched)
        return wfs_fail(error, EIO, "the pattern %s matches no tensor", step->pattern);
    return 0;
}

static int take_steps(deriving *d, wfs_derivation *derivation, wfs_error *error)
{
    size_t sweeps = 0;
    for (size_t i = 0; i < derivation->count; i++)
        sweeps += visits_all(&derivation->steps[i]);
    for (; d->edit.step < derivation->count; d->edit.step++) {
        wfs_step *step = &derivation->steps[d->edit.step];
        step->glob.meter = &d->family->effort.matching;
        sweeps -= visits_all(step);
        if (take_step(d, step, sweeps, error) < 0)
            return wfs_fail_at_step(wfs_source_path(d->builder->source), d->edit.step, error);
    }
    return 0;
}

static bool may_change_types(const wfs_derivation *derivation)
{
    size_t adds = 0;
    for (size_t i = 0; i < derivation->count; i++) {
        wfs_step_kind kind = derivation->steps[i].kind;
        adds += derivation->steps[i].paths != NULL;
        if (kind == WFS_STEP_CAST || kind == WFS_STEP_DEQUANTIZE)
            return true;
    }
    return adds > 1;
}

/* A GGUF's file type names the type that most of it has. Without one, llama.cpp works it out. */
static void update_file_type(const deriving *d)
{
    wfs_type_shares before = {0};
    wfs_type_shares after = {0};
    for (size_t i = 0; i < d->file_type_from->tensor_count; i++)
        wfs_type_shares_add(&before, &d->file_type_from->tensors[i]);
    for (size_t i = 0; i < d->edit.count; i++)
        if (!d->edit.items[i].is_gone)
            wfs_type_shares_add(&after, &d->edit.items[i].stored);
    wfs_dtype dtype = wfs_type_shares_main(&after);
    if (dtype == wfs_type_shares_main(&before))
        return;
    wfs_metadatum *datum =
        wfs_builder_find_metadatum(d->builder, wfs_slice_of(WFS_GGUF_FILE_TYPE_KEY));
    datum->typed = (wfs_typed_value){.is_typed = true, .type = WFS_GGUF_U32};
    datum->json = wfs_gguf_file_type(dtype);
    if (!datum->json)
        wfs_builder_remove_metadatum(d->builder, datum);
}

static int derive(wfs_builder *builder, family *f, wfs_error *error)
{
    const char *path = wfs_source_path(builder->source);
    WFS_AUTO(wfs_derivation) derivation = {0};
    WFS_TRY(wfs_derivation_read(&derivation, builder->source, error));
    WFS_AUTO(deriving) d = {builder,
                            f,
                            wfs_writer_for_derivation(builder->fileset->files->name),
                            {builder->manifest},
                            {&d.edit, builder->fileset, error}};
    builder->manifest->is_derived = true;
    char name[NAME_MAX + 1];
    if (wfs_derivation_name(builder->fileset->files->name, name) &&
        strcmp(name, builder->fileset->name) != 0)
        wfs_builder_warn(builder,
                         "the name %s is taken, so loaders will not find this edit; rename it, or "
                         "move it to a directory of its own",
                         name);
    WFS_TRY(take_steps(&d, &derivation, error));
    if (d.file_type_from && may_change_types(&derivation))
        update_file_type(&d);
    wfs_builder_close_metadata(builder);
    for (size_t i = 0; d.writer && i < d.edit.count; i++)
        if (!d.edit.items[i].is_gone &&
            wfs_writer_check(d.writer, &d.edit.items[i].stored, error) < 0)
            return wfs_fail_at_step(path, d.edit.items[i].step, error);
    return wfs_edit_finish(&d.edit, error);
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    if (!builder->fileset || !builder->fileset->is_derived)
        return wfs_builder_fail(builder, error, "a derivation cannot be a shard");
    WFS_AUTO(family) f = {&builder->manifest->pool};
    WFS_TRY(derive(builder, &f, error));
    /* Its tensors are sound all the same. */
    wfs_error why;
    if (wfs_writer_for_derivation(builder->fileset->files->name) == &wfs_gguf_writer &&
        wfs_gguf_check_usable(builder->manifest, &why) < 0)
        wfs_builder_warn(builder, "aligned/ and export refuse it as a GGUF: %s", why.message);
    return 0;
}

const wfs_reader wfs_derived_reader = {"derived", NULL, read_file};

/* Reads X.derive.json: applies its steps to the checkpoints that it adds. */
#include "format/derived/dequantize.h"
#include "format/derived/members.h"
#include "format/derived/steps.h"
#include "format/discover/file_name.h"
#include "format/gguf/types.h"
#include "format/parse.h"
#include "format/reader.h"
#include "format/writer.h"

/* Of a tensor by a step, in all. */
#define MAX_VISITS 100000000

typedef struct deriving {
    wfs_builder *builder;
    const wfs_writer *writer; /* or NULL */
    wfs_draft draft;
    wfs_configs configs;
    size_t added;
    uint64_t visits;
    wfs_text name;
} deriving;

static void deriving_clear(deriving *d)
{
    wfs_draft_clear(&d->draft);
    wfs_configs_clear(&d->configs);
    wfs_text_clear(&d->name);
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
        if (member->shard_count > 1 && wfs_gguf_is_split_key(datum.key))
            continue;
        WFS_TRY(check_metadatum(d, &datum, error));
        WFS_TRY(wfs_builder_metadatum(d->builder, datum, error));
    }
    return 0;
}

static int add(deriving *d, const wfs_step *step, size_t *matched, wfs_error *error)
{
    wfs_manifest *manifest = d->builder->manifest;
    const wfs_fileset *fileset = d->builder->fileset;
    if (d->added == fileset->member_count)
        return wfs_fail(error, ESTALE, "%s: it has changed", wfs_source_path(d->builder->source));
    WFS_AUTOPTR(wfs_manifest) member = wfs_fileset_parse(fileset->members[d->added++], error);
    if (!member)
        return wfs_fail_with(error, error);
    wfs_pool_absorb(&manifest->pool, &member->pool);
    uint32_t first;
    WFS_TRY(wfs_draft_take_sources(&d->draft, member, &first, error));
    for (size_t i = 0; i < member->tensor_count; i++) {
        const wfs_tensor *info = &member->tensors[i].info;
        if (step->pattern &&
            !wfs_glob_match(&step->glob, (wfs_slice){info->name, info->name_length}, NULL))
            continue;
        WFS_TRY(wfs_draft_put(&d->draft, &member->tensors[i], first, !member->is_derived, error));
        ++*matched;
    }
    d->visits += member->tensor_count;
    for (size_t i = 0; i < member->omission_count; i++)
        WFS_TRY(wfs_manifest_omit(manifest, error, "%s", member->omissions[i]));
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
    item->step = d->draft.step;
    if (wfs_draft_cast(&d->draft, stored, dtype, error) == 0)
        return 0;
    return wfs_fail(error, error->code, "tensor %s: %s", stored->info.name, error->message);
}

/* All at once, so that one may take the name that another gives up. */
static int rename_all(deriving *d, const wfs_step *step, wfs_item **items, size_t count,
                      wfs_error *error)
{
    for (size_t i = 0; i < count; i++) {
        wfs_slice captures[WFS_MAX_STARS];
        wfs_glob_match(&step->glob, wfs_item_name(items[i]), captures);
        wfs_text_reset(&d->name);
        wfs_glob_fill(&d->name, &step->new_name, captures);
        WFS_TRY(d->name.failed
                    ? wfs_fail_memory(error)
                    : wfs_draft_restore(&d->draft, items[i],
                                        (wfs_slice){d->name.data, d->name.length}, error));
        /* Each name is kept, so it costs as much as many visits. */
        if ((d->visits += 8 + d->name.length / 8) > MAX_VISITS)
            break;
        if (d->writer && d->writer->refuses_name &&
            d->writer->refuses_name(wfs_item_name(items[i])))
            items[i]->step = d->draft.step;
    }
    return 0;
}

static int edit(deriving *d, const wfs_step *step, size_t *matched, wfs_error *error)
{
    WFS_AUTOFREE wfs_item **items = NULL;
    for (wfs_item *item = d->draft.items; item && item < d->draft.items + d->draft.count; item++) {
        if (item->is_gone || !wfs_glob_match(&step->glob, wfs_item_name(item), NULL))
            continue;
        if (!wfs_grow(&items, *matched, sizeof(wfs_item *)))
            return wfs_fail_memory(error);
        items[(*matched)++] = item;
        if (step->kind == WFS_STEP_CAST)
            WFS_TRY(cast(d, item, step->dtype, error));
        else
            wfs_draft_drop(&d->draft, item);
    }
    return step->kind == WFS_STEP_RENAME ? rename_all(d, step, items, *matched, error) : 0;
}

static int set_metadatum(deriving *d, const char *key, const json_t *value, wfs_error *error)
{
    wfs_builder *builder = d->builder;
    wfs_metadatum *old = wfs_builder_find_metadatum(builder, wfs_slice_of(key));
    if (json_is_null(value) && !old)
        wfs_builder_warn(builder, "step %u: there is no metadata key %s to remove",
                         d->draft.step + 1, key);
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

static int take_step(deriving *d, const wfs_step *step, wfs_error *error)
{
    size_t matched = 0;
    const char *key;
    const json_t *value;
    json_object_foreach(step->metadata, key, value) WFS_TRY(set_metadatum(d, key, value, error));
    if (step->kind == WFS_STEP_ADD)
        WFS_TRY(add(d, step, &matched, error));
    else if (step->kind == WFS_STEP_DEQUANTIZE)
        WFS_TRY(wfs_draft_dequantize(&d->draft, &d->configs, &step->glob, step->dtype, &matched,
                                     error));
    else if (step->pattern)
        WFS_TRY(edit(d, step, &matched, error));
    d->visits += step->kind == WFS_STEP_ADD || !step->pattern ? 0 : d->draft.count;
    if (d->visits > MAX_VISITS)
        return wfs_fail(error, EIO, "the steps times the tensors are over the limit of %d",
                        MAX_VISITS);
    if (step->pattern && !matched)
        return wfs_fail(error, EIO, "the pattern %s matches no tensor", step->pattern);
    return 0;
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    const char *path = wfs_source_path(builder->source);
    if (!builder->fileset || !builder->fileset->is_derived)
        return wfs_builder_fail(builder, error, "a derivation cannot be a shard");
    WFS_AUTO(wfs_derivation) derivation = {0};
    WFS_TRY(wfs_derivation_read(&derivation, builder->source, error));
    WFS_AUTO(deriving) d = {builder,
                            wfs_writer_for_derivation(builder->fileset->files->name),
                            {builder->manifest},
                            {builder->fileset}};
    builder->manifest->is_derived = true;
    char name[NAME_MAX + 1];
    if (wfs_derivation_name(builder->fileset->files->name, name) &&
        strcmp(name, builder->fileset->name) != 0)
        wfs_builder_warn(builder,
                         "the name %s is taken, so loaders will not find this edit; rename it, or "
                         "move it to a directory of its own",
                         name);
    for (; d.draft.step < derivation.count; d.draft.step++)
        if (take_step(&d, &derivation.steps[d.draft.step], error) < 0)
            return wfs_fail_at_step(path, d.draft.step, error);
    wfs_builder_close_metadata(builder);
    for (size_t i = 0; d.writer && i < d.draft.count; i++)
        if (!d.draft.items[i].is_gone &&
            wfs_writer_check(d.writer, &d.draft.items[i].stored, error) < 0)
            return wfs_fail_at_step(path, d.draft.items[i].step, error);
    return wfs_draft_finish(&d.draft, error);
}

const wfs_reader wfs_derived_reader = {"derived", NULL, read_file,
                                       .list_companions = wfs_derived_list};

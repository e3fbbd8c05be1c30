#include "format/derived/config.h"

#include "base/path.h"
#include "format/derived/among.h"
#include "format/files/index.h"

#define MAX_CONFIG (16 * WFS_MIB)
/* As in thinker_config.text_config. */
#define MAX_NESTING 2

/* Keys that tell of a transform which the program applies to each layer's input. */
static const char rotations[] = "*hadamard* *rotation* *quarot* *spinquant* *convrot*";

void wfs_config_clear(wfs_config *config)
{
    while (config->count)
        json_decref(config->sections[--config->count].settings);
    json_decref(WFS_STEAL(config->comfy));
}

static size_t string_length(wfs_slice text)
{
    size_t at = 1;
    while (at < text.length && text.bytes[at] != '"')
        at += text.bytes[at] == '\\' ? 2 : 1;
    return wfs_min(at + 1, text.length);
}

static void quote_constants(wfs_text *out, wfs_slice text)
{
    static const char *const constants[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t n; text.length; text = (wfs_slice){text.bytes + n, text.length - n}) {
        const char *quote = "";
        n = *text.bytes == '"' ? string_length(text) : 1;
        for (size_t i = 0; i < WFS_COUNT(constants); i++) {
            if (wfs_slice_starts(text, constants[i])) {
                n = strlen(constants[i]);
                quote = "\"";
            }
        }
        wfs_text_puts(out, quote);
        wfs_text_add(out, text.bytes, n);
        wfs_text_puts(out, quote);
    }
}

int wfs_config_parse(wfs_slice text, const char *place, json_t **object, wfs_error *error)
{
    WFS_AUTO(wfs_text) strict = {0};
    json_error_t problem;
    wfs_text_puts(&strict, "");
    quote_constants(&strict, text);
    if (strict.failed)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_json_load((wfs_slice){strict.data, strict.length}, JSON_DECODE_INT_AS_REAL, object,
                          &problem, error));
    if (!*object)
        return wfs_fail(error, EIO, "%s: it is not valid JSON in UTF-8: line %d: %s", place,
                        problem.line, problem.text);
    if (!json_is_object(*object))
        return wfs_fail(error, EIO, "%s: it is not a JSON object", place);
    return 0;
}

static int add_section(wfs_config *config, wfs_section section, wfs_error *error)
{
    if (!section.settings || json_is_null(section.settings))
        return 0;
    if (!json_is_object(section.settings))
        return wfs_fail(error, EIO, "the quantisation in %s is not a JSON object", section.place);
    for (size_t i = 0; i < config->count; i++)
        if (config->sections[i].is_mlx >= section.is_mlx &&
            json_equal(config->sections[i].settings, section.settings))
            return 0;
    if (config->count == WFS_MAX_SECTIONS)
        return wfs_fail(error, EIO, "it has more descriptions than the limit of %d",
                        WFS_MAX_SECTIONS);
    json_incref(section.settings);
    config->sections[config->count++] = section;
    return 0;
}

static int fail_rotated(const char *place, const char *key, wfs_error *error)
{
    return wfs_fail(error, EIO,
                    "%s has %s, and weights that are rotated are wrong without the rotation", place,
                    key);
}

static int add_model(wfs_config *config, json_t *model, size_t depth, wfs_error *error)
{
    const char *place = wfs_config_names[0];
    const char *key;
    json_t *value;
    json_object_foreach(model, key, value)
    {
        wfs_slice name = wfs_slice_of(key);
        if (wfs_is_among(name, rotations) && !json_is_null(value) && !json_is_false(value))
            return fail_rotated(place, key, error);
        if (wfs_slice_is(name, "quantization") && json_is_object(value))
            WFS_TRY(add_section(config, (wfs_section){value, place, depth == 0}, error));
        else if (wfs_is_among(
                     name, "quantization_config quantize_config quant_config compression_config"))
            WFS_TRY(add_section(config, (wfs_section){value, place}, error));
        else if (wfs_slice_ends(name, "_config") && depth < MAX_NESTING)
            WFS_TRY(add_model(config, value, depth + 1, error));
    }
    return 0;
}

static bool may_read(const wfs_fileset *fileset, const wfs_source *source)
{
    for (size_t i = 0; fileset && i < fileset->file_count; i++)
        if (wfs_stamp_equal(&fileset->files[i].stamp, wfs_source_stamp(source)))
            return true;
    return !fileset;
}

int wfs_config_load(wfs_store *store, const char *directory, const char *name,
                    const wfs_fileset *fileset, json_t **root, wfs_error *error)
{
    WFS_AUTOFREE char *path = wfs_path_join(directory, name);
    if (!path)
        return wfs_fail_memory(error);
    wfs_error cause;
    WFS_AUTOPTR(wfs_source) source = wfs_store_find(store, path, &cause);
    if (!source && cause.code == ENOENT)
        return 0;
    if (!source)
        return wfs_fail_with(error, &cause);
    if (!may_read(fileset, source))
        return wfs_fail(error, EIO, "%s: it was not among the edit's files when they were listed",
                        path);
    WFS_AUTOFREE char *text = NULL;
    wfs_slice content;
    WFS_TRY(wfs_json_file_read(source, "a configuration", MAX_CONFIG, &text, &content, error));
    return wfs_config_parse(content, path, root, error);
}

static int read_file(wfs_config *config, wfs_store *store, const char *directory, size_t which,
                     const wfs_fileset *fileset, wfs_error *error)
{
    WFS_AUTOPTR(json_t) root = NULL;
    WFS_TRY(wfs_config_load(store, directory, wfs_config_names[which], fileset, &root, error));
    if (which == 0)
        return add_model(config, root, 0, error);
    return add_section(config, (wfs_section){root, wfs_config_names[which]}, error);
}

/* safetensors holds only strings, so an object is JSON inside JSON. */
static int parse_metadatum(const wfs_metadatum *datum, json_t **object, wfs_error *error)
{
    WFS_AUTO(wfs_text) scratch = {0};
    wfs_slice text = wfs_slice_of(datum->json);
    wfs_scanner scanner = wfs_scan(text.bytes, text.length);
    if (*datum->json == '"' && !wfs_scan_string(&scanner, &text, &scratch))
        return wfs_fail(error, scanner.lacks_memory ? ENOMEM : EIO, "%s: %s", datum->key,
                        scanner.problem);
    return wfs_config_parse(text, datum->key, object, error);
}

/* Metadata are free in form. A key that speaks of quantisation, or of how it is laid out, may say
 * who did it or name a scheme that is known, and nothing more. */
static bool is_unknown_setting(wfs_slice key, const char *json)
{
    wfs_slice value = wfs_slice_of(json);
    if (*json == '"')
        value = (wfs_slice){json + 1, value.length - 2};
    return wfs_is_among(key, "*quant* *swizzl* *nibble* *scale_layout* *scale_semantics*") &&
           !wfs_is_among(key, "*_by *version *tool *author *producer *software *date *source "
                              "*url *note *notes *quantizer") &&
           !wfs_is_among(value, "fp8 fp8_e4m3 fp8_e4m3fn fp8_e5m2 float8_e4m3fn float8_e5m2 "
                                "fp8_scaled scaled_fp8 mxfp8 mxfp4 nvfp4 gptq awq mlx affine "
                                "2 3 4 5 6 8 false none null") &&
           !(wfs_slice_is(key, "quantized") && wfs_is_among(value, "true"));
}

static int read_metadatum(wfs_config *config, const wfs_metadatum *datum, wfs_error *error)
{
    wfs_slice key = {datum->key, datum->key_length};
    WFS_AUTOPTR(json_t) object = NULL;
    if (wfs_slice_is(key, "_quantization_metadata"))
        return parse_metadatum(datum, &config->comfy, error);
    if (wfs_slice_is(key, "quantization_config") ||
        (wfs_slice_is(key, "quantization") && strchr(datum->json, '{'))) {
        WFS_TRY(parse_metadatum(datum, &object, error));
    } else if (wfs_slice_is(key, "quant_method")) {
        json_t *method;
        WFS_TRY(wfs_json_load(wfs_slice_of(datum->json), JSON_DECODE_ANY, &method, NULL, error));
        if (!method)
            return wfs_fail(error, EIO, "the quant_method in the metadata cannot be read");
        object = json_pack("{s:o}", datum->key, method);
        if (!object)
            return wfs_fail_memory(error);
    } else if (is_unknown_setting(key, datum->json)) {
        return wfs_fail(error, EIO, "the metadata have %s: %.100s, which weightfs does not know",
                        datum->key, datum->json);
    }
    return add_section(config, (wfs_section){object, "the metadata"}, error);
}

int wfs_config_check_metadata(const wfs_manifest *checkpoint, wfs_error *error)
{
    for (size_t i = 0; i < checkpoint->metadata_count; i++) {
        const wfs_metadatum *datum = &checkpoint->metadata[i];
        if (wfs_is_among((wfs_slice){datum->key, datum->key_length}, rotations) &&
            !wfs_is_among(wfs_slice_of(datum->json), "false \"false\" \"none\" null"))
            return fail_rotated("the metadata", datum->key, error);
    }
    return 0;
}

int wfs_config_read(wfs_config *config, const wfs_manifest *checkpoint, const wfs_fileset *fileset,
                    wfs_error *error)
{
    /* Such a manifest is made from a mount's tensor files. */
    if (!checkpoint->format)
        return wfs_fail(error, EIO, "its configuration is out of reach behind the mount");
    const wfs_source *head = checkpoint->index ? checkpoint->index : checkpoint->sources[0];
    WFS_AUTOFREE char *directory = wfs_path_parent(wfs_source_path(head));
    if (!directory)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < WFS_COUNT(wfs_config_names); i++)
        WFS_TRY(read_file(config, wfs_store_of(head), directory, i, fileset, error));
    for (size_t i = 0; i < checkpoint->metadata_count; i++)
        WFS_TRY(read_metadatum(config, &checkpoint->metadata[i], error));
    return 0;
}

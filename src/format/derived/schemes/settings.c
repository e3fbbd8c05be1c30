#include "format/derived/schemes/settings.h"

#include "format/derived/among.h"

typedef struct reading {
    wfs_claims *claims;
    wfs_error *error;
} reading;

const char *wfs_section_method(const wfs_section *section)
{
    const json_t *settings = section->settings;
    const json_t *named = json_object_get(settings, "quant_method");
    if (named && !json_is_null(named))
        return json_is_string(named) ? json_string_value(named) : "that is no string";
    if (json_object_get(settings, "quant_algo") ||
        json_object_get(json_object_get(settings, "quantization"), "quant_algo"))
        return "modelopt";
    return NULL;
}

/* Libraries write these for the features that are not in use. */
static bool is_unset(const json_t *value)
{
    return json_is_null(value) || (json_is_object(value) && !json_object_size(value)) ||
           (json_is_array(value) && !json_array_size(value));
}

static const wfs_setting *find_setting(const wfs_setting *settings, const char *key)
{
    while (settings && !(settings->keys && wfs_is_among(wfs_slice_of(key), settings->keys)))
        settings = settings->keys ? settings + 1 : settings->inner;
    return settings;
}

static bool is_allowed(const json_t *value, const char *allowed)
{
    if (json_is_string(value))
        return wfs_is_among(wfs_slice_of(json_string_value(value)), allowed);
    if (json_is_boolean(value))
        return wfs_is_among(wfs_slice_of(json_is_true(value) ? "true" : "false"), allowed);
    return json_is_number(value) && strcmp(allowed, "*") == 0;
}

static int fail_setting(const reading *r, const char *key, const json_t *value)
{
    WFS_AUTOFREE char *text = json_dumps(value, JSON_ENCODE_ANY);
    if (!text)
        return wfs_fail_memory(r->error);
    return wfs_fail(r->error, EIO, "%s has \"%s\": %.100s, which weightfs does not know for %s",
                    r->claims->place, key, text, r->claims->method);
}

static int read_object(const reading *r, const wfs_setting *settings, json_t *object, bool is_top);

static int read_value(const reading *r, const wfs_setting *setting, const char *key, json_t *value)
{
    if (setting->inner && json_is_object(value))
        return read_object(r, setting->inner, value, false);
    if (setting->inner && json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            WFS_TRY(read_value(r, setting, key, json_array_get(value, i)));
        return 0;
    }
    if (setting->values ? is_allowed(value, setting->values) : !setting->inner)
        return 0;
    return fail_setting(r, key, value);
}

static int read_object(const reading *r, const wfs_setting *settings, json_t *object, bool is_top)
{
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value)
    {
        if (is_unset(value) || (is_top && strcmp(key, "quant_method") == 0))
            continue;
        const wfs_setting *setting = find_setting(settings, key);
        if (!setting)
            return fail_setting(r, key, value);
        WFS_TRY(read_value(r, setting, key, value));
        if (setting->note && !setting->note(r->claims, value))
            return fail_setting(r, key, value);
    }
    return 0;
}

int wfs_section_understand(const wfs_section *section, const char *method, wfs_claims *claims,
                           wfs_error *error)
{
    const wfs_method *known = wfs_method_find(method);
    if (!known)
        return wfs_fail(error, EIO, "%s has the quant_method %s, which weightfs does not know",
                        section->place, method);
    wfs_claims found = {section->place, known->name};
    WFS_TRY(read_object(&(reading){&found, error}, known->settings, section->settings, true));
    *claims = found;
    return 0;
}

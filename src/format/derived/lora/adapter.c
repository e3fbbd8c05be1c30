#include "format/derived/lora/adapter.h"

#include <math.h>

#include "format/derived/among.h"
#include "format/derived/config.h"
#include "format/derived/effort.h"

/* What peft takes for r and for lora_alpha if they are left out. */
#define USUAL 8
/* Longer than any module's, and short enough that comparing it counts as one visit. */
#define MAX_LISTED_NAME 1024

typedef enum form {
    NUMBER = 1,
    FLAG = 2,
    STRING = 4,
    NUMBERS = 8, /* a list */
    STRINGS = 16,
    TABLE = 32, /* an object of numbers */
} form;

/* Any setting that is neither here nor among the next must be off. */
static const struct {
    const char *key;
    unsigned forms;
} understood[] = {
    {"r", NUMBER},
    {"lora_alpha", NUMBER},
    {"rank_pattern", TABLE},
    {"alpha_pattern", TABLE},
    {"use_rslora", FLAG},
    {"fan_in_fan_out", FLAG},
    {"lora_bias", FLAG},
    {"ensure_weight_tying", FLAG},
    {"target_modules", STRING | STRINGS},
    {"exclude_modules", STRING | STRINGS},
    {"layers_to_transform", NUMBER | NUMBERS},
    {"layers_pattern", STRING | STRINGS},
    {"modules_to_save", STRINGS},
    {"init_lora_weights", FLAG | STRING},
    {"bias", STRING}, /* the biases that it has trained are among the tensors */
    {"task_type", STRING},
    {"peft_type", STRING},
};

/* These say where it comes from, matter only in training, or count only with another setting. */
static const char harmless[] =
    "auto_mapping base_model_name_or_path revision peft_version inference_mode lora_dropout "
    "runtime_config megatron_core qalora_group_size eva_config corda_config astra_config "
    "loftq_config lora_ga_config";

/* The others change the base's weights, which the adapter then does not fit. */
static const char harmless_starts[] = "gaussian eva orthogonal mica nora";

/* What a setting's regular expression has to match of a module's name: all of it, its last parts,
 * or the part before the number of its layer. */
static const wfs_regex_frame whole_name = {"", "", true};
static const wfs_regex_frame end_of_name = {"(.*\\.)?(", ")", true};
static const wfs_regex_frame before_layer = {"(?:^|.*?\\.)", "\\.(\\d+)\\."};
/* Without layers_pattern, any part but the first may come before that number. */
#define ANY_LAYERS "(?!^)[^.]*"

void wfs_adapter_clear(wfs_adapter *adapter)
{
    json_decref(adapter->settings);
    wfs_regexes_clear(&adapter->regexes);
}

static json_t *setting(const wfs_adapter *adapter, const char *key)
{
    return json_object_get(adapter->settings, key);
}

static bool is_on(const json_t *value)
{
    if (json_is_array(value) || json_is_object(value))
        return json_array_size(value) || json_object_size(value);
    if (json_is_string(value))
        return json_string_length(value);
    return json_is_true(value) || json_is_number(value);
}

bool wfs_adapter_has(const wfs_adapter *adapter, const char *key)
{
    return is_on(setting(adapter, key));
}

/* A list's item, or the value itself if it stands for a list of one. NULL after the last. */
static const json_t *item_of(const json_t *value, size_t number)
{
    if (json_is_array(value))
        return json_array_get(value, number);
    return number == 0 && is_on(value) ? value : NULL;
}

static unsigned forms_of(json_t *value)
{
    unsigned forms = json_is_array(value) ? NUMBERS | STRINGS : 0;
    const char *key;
    const json_t *item;
    for (size_t i = 0; (item = json_array_get(value, i)); i++) {
        bool is_name = json_is_string(item) && json_string_length(item) <= MAX_LISTED_NAME;
        forms &= (json_is_number(item) ? NUMBERS : 0U) | (is_name ? STRINGS : 0U);
    }
    forms |= json_is_object(value) ? TABLE : 0;
    json_object_foreach(value, key, item) forms &= json_is_number(item) ? TABLE : 0;
    forms |= json_is_number(value) ? NUMBER : 0;
    forms |= json_is_boolean(value) ? FLAG : 0;
    return forms | (json_is_string(value) ? STRING : 0);
}

static int check_setting(const char *key, json_t *value, wfs_error *error)
{
    for (size_t i = 0; i < WFS_COUNT(understood); i++) {
        bool may_be_null = understood[i].forms != NUMBER;
        if (strcasecmp(key, understood[i].key) != 0)
            continue;
        if (strcmp(key, understood[i].key) != 0)
            return wfs_fail(error, EIO, "the setting %s should be in lower case", key);
        if (!(forms_of(value) & understood[i].forms) && !(may_be_null && json_is_null(value)))
            return wfs_fail(error, EIO, "the setting %s has a value of the wrong type", key);
        return 0;
    }
    if (is_on(value) && !wfs_is_among(wfs_slice_of(key), harmless))
        return wfs_fail(error, EIO, "weightfs cannot merge an adapter with the setting %s", key);
    return 0;
}

static int check_settings(const wfs_adapter *adapter, wfs_error *error)
{
    const char *type = json_string_value(setting(adapter, "peft_type"));
    const char *start = json_string_value(setting(adapter, "init_lora_weights"));
    if (!type || !wfs_is_among(wfs_slice_of(type), "LORA"))
        return wfs_fail(error, EIO, "its peft_type is %s, and weightfs merges only LORA",
                        type ? type : "missing");
    if (start && !wfs_is_among(wfs_slice_of(start), harmless_starts))
        return wfs_fail(error, EIO,
                        "its init_lora_weights is %s, so it was trained on other weights than the "
                        "base has; have peft save it as a plain LoRA",
                        start);
    const char *key;
    json_t *value;
    json_object_foreach(adapter->settings, key, value) WFS_TRY(check_setting(key, value, error));
    return 0;
}

int wfs_adapter_read(wfs_adapter *adapter, const wfs_fileset *tensors, const wfs_fileset *edit,
                     wfs_error *error)
{
    adapter->regexes.visits = adapter->visits;
    WFS_TRY(wfs_config_load(tensors->store, tensors->directory, WFS_ADAPTER_CONFIG, edit,
                            &adapter->settings, error));
    if (!adapter->settings)
        return wfs_fail(error, EIO, "%s has no " WFS_ADAPTER_CONFIG ", as a LoRA of peft's does",
                        tensors->directory);
    if (check_settings(adapter, error) < 0)
        return wfs_fail(error, EIO, "%s/" WFS_ADAPTER_CONFIG ": %s", tensors->directory,
                        error->message);
    return 0;
}

static bool ends_in(wfs_slice module, const char *name)
{
    size_t rest = module.length - strlen(name);
    return wfs_slice_ends(module, name) && (!rest || module.bytes[rest - 1] == '.');
}

/* A string is a regular expression for all of MODULE, and a list has names that it may end in. */
static int is_named(wfs_adapter *adapter, const json_t *names, wfs_slice module, bool *is,
                    wfs_error *error)
{
    wfs_slice found = {0};
    if (json_is_string(names))
        WFS_TRY(wfs_regex_match(&adapter->regexes, &whole_name, json_string_value(names), module,
                                &found, error));
    *is = found.bytes != NULL;
    for (size_t i = 0; !*is && i < json_array_size(names); i++, ++*adapter->visits)
        *is = ends_in(module, json_string_value(json_array_get(names, i)));
    return 0;
}

static int is_in_chosen_layer(wfs_adapter *adapter, wfs_slice module, bool *is, wfs_error *error)
{
    const json_t *patterns = setting(adapter, "layers_pattern");
    const json_t *layers = setting(adapter, "layers_to_transform");
    const json_t *item;
    wfs_slice digits = {0};
    if (!is_on(patterns))
        WFS_TRY(
            wfs_regex_match(&adapter->regexes, &before_layer, ANY_LAYERS, module, &digits, error));
    for (size_t i = 0; !digits.bytes && (item = item_of(patterns, i)); i++)
        WFS_TRY(wfs_regex_match(&adapter->regexes, &before_layer, json_string_value(item), module,
                                &digits, error));
    *is = false;
    if (!digits.bytes)
        return 0;
    double layer = (double)strtoull(digits.bytes, NULL, 10);
    for (size_t i = 0; (item = item_of(layers, i)); i++, ++*adapter->visits)
        *is |= json_number_value(item) == layer;
    return 0;
}

static bool is_listed_whole(const wfs_adapter *adapter, const json_t *names, wfs_slice module)
{
    for (size_t i = 0; i < json_array_size(names); i++, ++*adapter->visits)
        if (wfs_slice_is(module, json_string_value(json_array_get(names, i))))
            return true;
    return false;
}

/* peft would pass over the tensors of a module that the settings leave out. */
static int check_targeted(wfs_adapter *adapter, wfs_slice module, wfs_error *error)
{
    const json_t *targets = setting(adapter, "target_modules");
    const char *pattern = json_string_value(targets);
    bool is_chosen = true;
    bool is_excluded;
    /* Otherwise peft chooses by the kind of model, as it did when it saved them. */
    if (is_on(targets) && !(pattern && strcasecmp(pattern, "all-linear") == 0))
        WFS_TRY(is_named(adapter, targets, module, &is_chosen, error));
    if (!is_chosen)
        return wfs_fail(error, EIO, "the target_modules leave it out");
    WFS_TRY(is_named(adapter, setting(adapter, "exclude_modules"), module, &is_excluded, error));
    if (is_excluded)
        return wfs_fail(error, EIO, "the exclude_modules leave it out");
    if (wfs_adapter_has(adapter, "layers_to_transform") &&
        !is_listed_whole(adapter, targets, module))
        WFS_TRY(is_in_chosen_layer(adapter, module, &is_chosen, error));
    return is_chosen ? 0 : wfs_fail(error, EIO, "the layers_to_transform leave it out");
}

/* The value of the first of the PATTERNS that fits the end of MODULE, or else of the setting KEY.
 */
static int number_for(wfs_adapter *adapter, const char *patterns, const char *key, wfs_slice module,
                      double *number, wfs_error *error)
{
    const char *pattern;
    const json_t *value;
    *number = setting(adapter, key) ? json_number_value(setting(adapter, key)) : USUAL;
    json_object_foreach(setting(adapter, patterns), pattern, value)
    {
        wfs_slice found;
        WFS_TRY(wfs_regex_match(&adapter->regexes, &end_of_name, pattern, module, &found, error));
        if (found.bytes) {
            *number = json_number_value(value);
            break;
        }
    }
    return 0;
}

int wfs_adapter_scaling(wfs_adapter *adapter, wfs_slice module, uint64_t rank, double *scaling,
                        wfs_error *error)
{
    double r;
    double alpha;
    WFS_TRY(check_targeted(adapter, module, error));
    WFS_TRY(number_for(adapter, "rank_pattern", "r", module, &r, error));
    WFS_TRY(number_for(adapter, "alpha_pattern", "lora_alpha", module, &alpha, error));
    if (r != (double)rank)
        return wfs_fail(error, EIO, "its rank is %ju, but r and rank_pattern give it %g",
                        (uintmax_t)rank, r);
    *scaling = alpha / (wfs_adapter_has(adapter, "use_rslora") ? sqrt(r) : r);
    return 0;
}

bool wfs_adapter_saves(const wfs_adapter *adapter, wfs_slice module)
{
    const json_t *names = setting(adapter, "modules_to_save");
    for (size_t end = 1; end <= module.length && *adapter->visits <= WFS_MAX_VISITS; end++) {
        if (end < module.length && module.bytes[end] != '.')
            continue;
        /* Unlike a target, it need not be a whole name. */
        for (size_t i = 0; i < json_array_size(names); i++, ++*adapter->visits)
            if (wfs_slice_ends((wfs_slice){module.bytes, end},
                               json_string_value(json_array_get(names, i))))
                return true;
    }
    return false;
}

bool wfs_adapter_may_have_tied_head(const wfs_adapter *adapter)
{
    const char *task = json_string_value(setting(adapter, "task_type"));
    return !task || wfs_is_among(wfs_slice_of(task), "*_LM");
}

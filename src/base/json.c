#include "base/json.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#define INDENT 2

static void start_line(const wfs_json *json)
{
    char *line = wfs_text_extend(json->out, 1 + json->indent);
    if (!line)
        return;
    line[0] = '\n';
    memset(line + 1, ' ', json->indent);
}

/* Starts the next value of the innermost level, and returns how much of ", " is still due. */
static size_t start_value(wfs_json *json)
{
    if (json->depth == 0)
        return 0;
    wfs_json_level *level = &json->levels[json->depth - 1];
    size_t commas = level->has_values;
    level->has_values = true;
    if (!level->has_lines)
        return json->is_compact ? commas : 2 * commas;
    wfs_text_add(json->out, ",", commas);
    start_line(json);
    return 0;
}

static size_t colon_length(const wfs_json *json)
{
    return json->is_compact ? strlen(":") : strlen(": ");
}

static bool is_in_object(const wfs_json *json)
{
    return json->depth > 0 && json->levels[json->depth - 1].closing == '}';
}

void wfs_json_key(wfs_json *json, const char *bytes, size_t length)
{
    assert(is_in_object(json) && !json->has_key);
    wfs_text_add(json->out, ", ", start_value(json));
    wfs_text_json(json->out, bytes, length);
    wfs_text_add(json->out, ": ", colon_length(json));
    json->has_key = true;
}

/* In one append, since a description has nine keys for each tensor. */
static void add_plain_key(wfs_json *json, const char *key)
{
    size_t comma = start_value(json);
    size_t length = strlen(key);
    size_t colon = colon_length(json);
    char *at = wfs_text_claim(json->out, comma + 1 + length + 1 + colon);
    if (!at)
        return;
    at = mempcpy(at, ", ", comma);
    *at++ = '"';
    at = mempcpy(at, key, length);
    *at++ = '"';
    memcpy(at, ": ", colon);
}

wfs_text *wfs_json_value(wfs_json *json, const char *key)
{
    assert((key != NULL) + json->has_key == is_in_object(json));
    if (key)
        add_plain_key(json, key);
    else if (!json->has_key)
        wfs_text_add(json->out, ", ", start_value(json));
    json->has_key = false;
    return json->out;
}

static void open_level(wfs_json *json, const char *key, const char *brackets)
{
    assert(json->depth < WFS_JSON_WRITER_DEPTH);
    wfs_text_add(wfs_json_value(json, key), brackets, 1);
    json->levels[json->depth++] = (wfs_json_level){.closing = brackets[1]};
}

void wfs_json_object(wfs_json *json, const char *key)
{
    open_level(json, key, "{}");
}

void wfs_json_array(wfs_json *json, const char *key)
{
    open_level(json, key, "[]");
}

void wfs_json_use_lines(wfs_json *json)
{
    assert(json->depth > 0 && !json->levels[json->depth - 1].has_values);
    json->levels[json->depth - 1].has_lines = true;
    json->indent += INDENT;
}

void wfs_json_end(wfs_json *json)
{
    assert(json->depth > 0 && !json->has_key);
    const wfs_json_level *level = &json->levels[--json->depth];
    if (level->has_lines) {
        json->indent -= INDENT;
        if (level->has_values)
            start_line(json);
    }
    wfs_text_add(json->out, &level->closing, 1);
}

void wfs_json_finish(wfs_json *json)
{
    assert(json->depth == 1);
    wfs_json_end(json);
    wfs_text_puts(json->out, "\n");
}

void wfs_json_null(wfs_json *json, const char *key)
{
    wfs_text_puts(wfs_json_value(json, key), "null");
}

void wfs_json_bool(wfs_json *json, const char *key, bool value)
{
    wfs_text_puts(wfs_json_value(json, key), value ? "true" : "false");
}

void wfs_json_number(wfs_json *json, const char *key, uint64_t number)
{
    wfs_text_number(wfs_json_value(json, key), number);
}

void wfs_json_number_or_null(wfs_json *json, const char *key, uint64_t number, bool is_known)
{
    if (is_known)
        wfs_json_number(json, key, number);
    else
        wfs_json_null(json, key);
}

void wfs_json_real(wfs_json *json, const char *key, double value)
{
    wfs_text_real(wfs_json_value(json, key), value, false);
}

void wfs_json_rounded(wfs_json *json, const char *key, double value, int decimals)
{
    if (isfinite(value))
        wfs_text_printf(wfs_json_value(json, key), "%.*f", decimals, value);
    else
        wfs_json_real(json, key, value);
}

void wfs_json_string(wfs_json *json, const char *key, const char *string)
{
    if (string)
        wfs_json_bytes(json, key, string, strlen(string));
    else
        wfs_json_null(json, key);
}

void wfs_json_bytes(wfs_json *json, const char *key, const char *bytes, size_t length)
{
    wfs_text_json(wfs_json_value(json, key), bytes, length);
}

void wfs_json_hex(wfs_json *json, const char *key, uint64_t number)
{
    wfs_text_printf(wfs_json_value(json, key), "\"%016" PRIx64 "\"", number);
}

void wfs_json_numbers(wfs_json *json, const char *key, const uint64_t *numbers, size_t count)
{
    wfs_text_shape(wfs_json_value(json, key), numbers, count);
}

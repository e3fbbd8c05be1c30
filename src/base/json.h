/* The JSON writer: it places the commas, the quotes and the brackets.
 *
 * A writer appends to a wfs_text that it borrows, so a failure shows as that text's `failed`. The
 * text may be printed and emptied at any point, which lets a long document stream. Start with
 * `wfs_json json = {&text};`.
 *
 * KEY is the member's name in an object, and is written as it is, so it must need no escape. It is
 * NULL in an array, at the top, and after wfs_json_key. */
#pragma once

#include "base/text.h"

/* No input chooses the depth beyond a limit of its own, and the deepest of those is below this. */
#define WFS_JSON_WRITER_DEPTH 96

typedef struct wfs_json_level {
    char closing;
    bool has_lines;
    bool has_values;
} wfs_json_level;

typedef struct wfs_json {
    wfs_text *out;
    bool is_compact; /* no space follows a comma or a colon */
    /* The rest is the writer's own. */
    bool has_key; /* the next value's key is written */
    size_t depth;
    size_t indent;
    wfs_json_level levels[WFS_JSON_WRITER_DEPTH];
} wfs_json;

void wfs_json_object(wfs_json *json, const char *key);
void wfs_json_array(wfs_json *json, const char *key);
/* Gives each value of the object or array that was just opened a line of its own. */
void wfs_json_use_lines(wfs_json *json);
/* Closes the innermost object or array. */
void wfs_json_end(wfs_json *json);
/* Closes the outermost, which must be the only one open, and ends the line. */
void wfs_json_finish(wfs_json *json);

/* The next value's key, for a name that comes from a file. */
void wfs_json_key(wfs_json *json, const char *bytes, size_t length);

void wfs_json_null(wfs_json *json, const char *key);
void wfs_json_bool(wfs_json *json, const char *key, bool value);
void wfs_json_number(wfs_json *json, const char *key, uint64_t number);
void wfs_json_number_or_null(wfs_json *json, const char *key, uint64_t number, bool is_known);
/* Reads back exactly. NaN and the infinities are strings. */
void wfs_json_real(wfs_json *json, const char *key, double value);
/* A measurement, rounded to so many DECIMALS. For programs alone, whose locale is "C". */
void wfs_json_rounded(wfs_json *json, const char *key, double value, int decimals);
/* Null if STRING is NULL. Bytes that are not UTF-8 become U+FFFD. */
void wfs_json_string(wfs_json *json, const char *key, const char *string);
void wfs_json_bytes(wfs_json *json, const char *key, const char *bytes, size_t length);
/* A string of 16 hexadecimal digits, since many readers round a number of 64 bits. */
void wfs_json_hex(wfs_json *json, const char *key, uint64_t number);
/* [4096,128] */
void wfs_json_numbers(wfs_json *json, const char *key, const uint64_t *numbers, size_t count);
/* Starts a value, and returns the text to which the caller appends it as JSON. */
wfs_text *wfs_json_value(wfs_json *json, const char *key);

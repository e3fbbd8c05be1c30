/* A growing buffer of text or bytes, and the escapes that keep names from files harmless.
 *
 * Appends do not report failure one by one: check `failed` at the end. The buffer owns `data`,
 * which is NUL-terminated once anything was appended. Zero is an empty buffer. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct wfs_text {
    char *data;
    size_t length;
    size_t capacity;
    bool failed;
} wfs_text;

void wfs_text_clear(wfs_text *text);
/* Empties the buffer but keeps its memory. */
void wfs_text_reset(wfs_text *text);
/* Hands the string to the caller and empties the buffer; NULL if an append failed. */
char *wfs_text_take(wfs_text *text);

/* Appends LENGTH zeros and returns where they start, or NULL. */
char *wfs_text_extend(wfs_text *text, size_t length);
/* The same without the zeros, for a caller that fills them all. */
char *wfs_text_claim(wfs_text *text, size_t length);
void wfs_text_add(wfs_text *text, const void *bytes, size_t length);
void wfs_text_puts(wfs_text *text, const char *string);
void wfs_text_printf(wfs_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));
void wfs_text_number(wfs_text *text, uint64_t number);
/* [4096,128] */
void wfs_text_shape(wfs_text *text, const uint64_t *shape, size_t rank);
/* A quoted JSON string; bytes that are not UTF-8 become U+FFFD. */
void wfs_text_json(wfs_text *text, const char *bytes, size_t length);
/* A JSON number that reads back exactly, as a float if SINGLE; NaN and infinities are strings. */
void wfs_text_real(wfs_text *text, double value, bool single);
/* For a terminal: whatever is not printable becomes \xNN. */
void wfs_text_printable(wfs_text *text, const char *bytes, size_t length);

/* The length of the UTF-8 character at BYTES, or 0 if it is invalid. LENGTH is at least 1. */
size_t wfs_utf8_length(const char *bytes, size_t length);
/* The same, but also 0 for a control character (C0, DEL or C1). */
size_t wfs_printable_length(const char *bytes, size_t length);

/* "1.5 GiB", in storage that lasts until the end of the full expression. */
typedef struct wfs_size_text {
    char text[16];
} wfs_size_text;
wfs_size_text wfs_format_size(uint64_t bytes);
#define WFS_SIZE(bytes) (wfs_format_size(bytes).text)

/* A formatted string that the caller frees, or NULL. */
char *wfs_format(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool wfs_has_suffix(const char *string, const char *suffix);

#include "base/text.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "base/slice.h"

void wfs_text_clear(wfs_text *text)
{
    free(text->data);
    *text = (wfs_text){0};
}

void wfs_text_reset(wfs_text *text)
{
    text->length = 0;
    if (text->data)
        text->data[0] = '\0';
}

char *wfs_text_take(wfs_text *text)
{
    wfs_text_add(text, "", 0);
    char *data = text->failed ? NULL : WFS_STEAL(text->data);
    wfs_text_clear(text);
    return data;
}

char *wfs_text_claim(wfs_text *text, size_t length)
{
    if (text->failed || length > SIZE_MAX / 4 - text->length) {
        text->failed = true;
        return NULL;
    }
    if (!text->data || text->length + length >= text->capacity) {
        size_t capacity = wfs_max(text->length + length + 64, text->capacity + text->capacity / 2);
        char *grown = realloc(text->data, capacity);
        text->failed = !grown;
        if (!grown)
            return NULL;
        text->data = grown;
        text->capacity = capacity;
    }
    char *start = text->data + text->length;
    text->length += length;
    start[length] = '\0';
    return start;
}

char *wfs_text_extend(wfs_text *text, size_t length)
{
    char *start = wfs_text_claim(text, length);
    return start ? memset(start, 0, length) : NULL;
}

void wfs_text_add(wfs_text *text, const void *bytes, size_t length)
{
    char *start = wfs_text_claim(text, length);
    if (start && length)
        memcpy(start, bytes, length);
}

void wfs_text_puts(wfs_text *text, const char *string)
{
    wfs_text_add(text, string, strlen(string));
}

void wfs_text_printf(wfs_text *text, const char *format, ...)
{
    char *formatted;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&formatted, format, arguments);
    va_end(arguments);
    if (length < 0) {
        text->failed = true;
        return;
    }
    wfs_text_add(text, formatted, (size_t)length);
    free(formatted);
}

void wfs_text_number(wfs_text *text, uint64_t number)
{
    char digits[20];
    size_t start = sizeof(digits);
    do {
        digits[--start] = (char)('0' + number % 10);
        number /= 10;
    } while (number);
    wfs_text_add(text, digits + start, sizeof(digits) - start);
}

void wfs_text_shape(wfs_text *text, const uint64_t *shape, size_t rank)
{
    wfs_text_puts(text, "[");
    for (size_t i = 0; i < rank; i++) {
        wfs_text_add(text, ",", i > 0);
        wfs_text_number(text, shape[i]);
    }
    wfs_text_puts(text, "]");
}

/* The length that the first byte of a character past ASCII announces; 0 if none starts so. */
static size_t announced_length(unsigned char first)
{
    size_t ones = (size_t)__builtin_clz(~((unsigned)first << 24));
    return ones >= 2 && ones <= 4 ? ones : 0;
}

size_t wfs_utf8_length(const char *bytes, size_t length)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *b = (const unsigned char *)bytes;
    if (b[0] < 0x80)
        return 1;
    size_t n = announced_length(b[0]);
    if (n == 0 || n > length)
        return 0;
    uint32_t point = b[0] & (0x7fu >> n);
    for (size_t i = 1; i < n; i++) {
        if ((b[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (b[i] & 0x3fu);
    }
    bool surrogate = point >= 0xd800 && point <= 0xdfff;
    return point < smallest[n] || point > 0x10ffff || surrogate ? 0 : n;
}

size_t wfs_printable_length(const char *bytes, size_t length)
{
    const unsigned char *b = (const unsigned char *)bytes;
    if (b[0] < 0x80)
        return b[0] >= 0x20 && b[0] != 0x7f;
    size_t n = wfs_utf8_length(bytes, length);
    return n == 2 && b[0] == 0xc2 && b[1] < 0xa0 ? 0 : n;
}

/* How many bytes at the start stand for themselves in a JSON string. */
static size_t count_plain(const char *bytes, size_t length)
{
    size_t at = 0;
    while (at < length && bytes[at] != '"' && bytes[at] != '\\') {
        bool is_ascii = bytes[at] >= ' ' && bytes[at] <= '~';
        size_t n = is_ascii ? 1 : wfs_printable_length(bytes + at, length - at);
        if (n == 0)
            break;
        at += n;
    }
    return at;
}

/* Appends the escape of the first character, and returns how many bytes that stands for. */
static size_t add_escape(wfs_text *text, const char *bytes, size_t length)
{
    size_t n = wfs_utf8_length(bytes, length);
    if (n == 0) {
        wfs_text_puts(text, "\\ufffd");
        return 1;
    }
    char escape[sizeof("\\u0000")] = {'\\', bytes[0]};
    /* A control character's last byte is its code point, in C1 too. */
    if (bytes[0] != '"' && bytes[0] != '\\')
        snprintf(escape, sizeof(escape), "\\u%04x", (unsigned char)bytes[n - 1]);
    wfs_text_puts(text, escape);
    return n;
}

void wfs_text_json(wfs_text *text, const char *bytes, size_t length)
{
    wfs_text_add(text, "\"", 1);
    for (size_t at = 0; at < length;) {
        size_t plain = count_plain(bytes + at, length - at);
        wfs_text_add(text, bytes + at, plain);
        at += plain;
        if (at < length)
            at += add_escape(text, bytes + at, length - at);
    }
    wfs_text_add(text, "\"", 1);
}

void wfs_text_real(wfs_text *text, double value, bool single)
{
    if (isnan(value)) {
        wfs_text_puts(text, "\"NaN\"");
        return;
    }
    if (isinf(value)) {
        wfs_text_puts(text, value < 0 ? "\"-Infinity\"" : "\"Infinity\"");
        return;
    }
    /* The shorter form, unless that reads back as another number. */
    char digits[40];
    snprintf(digits, sizeof(digits), "%.*g", single ? FLT_DIG : DBL_DIG, value);
    double read_back = single ? strtof(digits, NULL) : strtod(digits, NULL);
    if (read_back != value)
        snprintf(digits, sizeof(digits), "%.*g", single ? FLT_DECIMAL_DIG : DBL_DECIMAL_DIG, value);
    /* The library runs in its caller's locale. */
    char *comma = strchr(digits, ',');
    if (comma)
        *comma = '.';
    wfs_text_puts(text, digits);
    wfs_text_puts(text, strpbrk(digits, ".e") ? "" : ".0");
}

void wfs_text_printable(wfs_text *text, const char *bytes, size_t length)
{
    wfs_text_add(text, "", 0);
    for (size_t at = 0, n; at < length; at += n + !n) {
        n = wfs_printable_length(bytes + at, length - at);
        if (n)
            wfs_text_add(text, bytes + at, n);
        else
            wfs_text_printf(text, "\\x%02x", (unsigned char)bytes[at]);
    }
}

wfs_size_text wfs_format_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    wfs_size_text result;
    snprintf(result.text, sizeof(result.text), "%.*f %s", unit > 0, value, units[unit]);
    return result;
}

char *wfs_format(const char *format, ...)
{
    char *formatted;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&formatted, format, arguments);
    va_end(arguments);
    return length < 0 ? NULL : formatted;
}

bool wfs_has_suffix(const char *string, const char *suffix)
{
    return wfs_slice_ends(wfs_slice_of(string), suffix);
}

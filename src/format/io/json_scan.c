#include "format/io/json_scan.h"

#include <endian.h>
#include <jansson.h>

wfs_scanner wfs_scan(const char *text, size_t length)
{
    return (wfs_scanner){.start = text, .at = text, .end = text + length};
}

static bool fail(wfs_scanner *scanner, const char *problem)
{
    if (!scanner->problem)
        scanner->problem = scanner->at == scanner->end ? "the text ends too early" : problem;
    return false;
}

char wfs_scan_peek(wfs_scanner *scanner)
{
    for (; !scanner->problem && scanner->at < scanner->end; scanner->at++) {
        char c = *scanner->at;
        if (c != ' ' && c != '\n' && c != '\r' && c != '\t')
            return c;
    }
    return 0;
}

/* Most text has no white space. */
static inline char peek(wfs_scanner *scanner)
{
    if (!scanner->problem && scanner->at != scanner->end && *scanner->at > ' ')
        return *scanner->at;
    return wfs_scan_peek(scanner);
}

static inline bool take(wfs_scanner *scanner, char wanted)
{
    if (peek(scanner) != wanted)
        return false;
    scanner->at++;
    return true;
}

bool wfs_scan_open(wfs_scanner *scanner, char bracket)
{
    scanner->opened = true;
    return take(scanner, bracket) ||
           fail(scanner, bracket == '{' ? "an object was expected" : "a list was expected");
}

static inline bool step(wfs_scanner *scanner, char closing)
{
    bool first = scanner->opened;
    scanner->opened = false;
    if (scanner->problem || take(scanner, closing))
        return false;
    return first || take(scanner, ',') || fail(scanner, "a comma was expected");
}

bool wfs_scan_element(wfs_scanner *scanner)
{
    return step(scanner, ']');
}

typedef struct feeding {
    wfs_slice rest;
    bool lacked_memory;
} feeding;

/* jansson clears errno for each number, so it gets the text in pieces that end at every digit. */
static size_t feed(void *buffer, size_t room, void *context)
{
    feeding *f = context;
    f->lacked_memory |= errno == ENOMEM;
    size_t length = 0;
    for (bool is_digit = false; !is_digit && length < room && length < f->rest.length; length++)
        is_digit = f->rest.bytes[length] >= '0' && f->rest.bytes[length] <= '9';
    if (length)
        memcpy(buffer, f->rest.bytes, length);
    f->rest = (wfs_slice){f->rest.bytes + length, f->rest.length - length};
    return length;
}

/* Returns whether an allocation may have failed. */
static bool load(wfs_slice text, size_t flags, json_t **value, json_error_t *problem)
{
    feeding f = {text};
    errno = 0;
    *value = json_load_callback(feed, &f, flags, problem);
    return f.lacked_memory || errno == ENOMEM;
}

/* jansson reports most failed allocations as bad syntax, and after some it goes on with a byte
 * missing, so errno is the only witness. A malloc that succeeds may set that too, which is why a
 * second parse decides. */
int wfs_json_load(wfs_slice text, size_t flags, json_t **value, json_error_t *problem,
                  wfs_error *error)
{
    if (!load(text, flags, value, problem))
        return 0;
    WFS_AUTOPTR(json_t) first = WFS_STEAL(*value);
    WFS_AUTOPTR(json_t) second = NULL;
    if (load(text, flags, &second, problem) && !json_equal(first, second))
        return wfs_fail_memory(error);
    *value = WFS_STEAL(second);
    return 0;
}

static bool fail_memory(wfs_scanner *scanner)
{
    scanner->lacks_memory = true;
    scanner->problem = "out of memory";
    return false;
}

static bool decode(wfs_scanner *scanner, wfs_slice *string, wfs_text *scratch)
{
    wfs_slice quoted = {string->bytes - 1, string->length + 2};
    WFS_AUTOPTR(json_t) value = NULL;
    if (wfs_json_load(quoted, JSON_DECODE_ANY | JSON_ALLOW_NUL, &value, NULL, NULL) < 0)
        return fail_memory(scanner);
    if (!value)
        return fail(scanner, "a string has an invalid escape or is not UTF-8");
    wfs_text_reset(scratch);
    wfs_text_add(scratch, json_string_value(value), json_string_length(value));
    if (scratch->failed)
        return fail_memory(scanner);
    *string = (wfs_slice){scratch->data, scratch->length};
    return true;
}

/* Moves AT up to the first quote, backslash or control character, eight bytes at a time. It may
 * stop short of that within the last eight. */
static inline const char *skip_plain(const char *at, const char *end)
{
    const uint64_t ones = UINT64_MAX / 0xff;
    for (uint64_t word; end - at >= 8; at += 8) {
        memcpy(&word, at, 8);
        word = le64toh(word);
        /* Each subtraction sets the top bit of the first byte that is less than it. */
        uint64_t marks =
            ((word ^ ones * '"') - ones) | ((word ^ ones * '\\') - ones) | (word - ones * ' ');
        if ((marks &= ~word & ones * 0x80))
            return at + __builtin_ctzll(marks) / 8;
    }
    return at;
}

/* Without SCRATCH, escapes are left as they are. */
bool wfs_scan_string(wfs_scanner *scanner, wfs_slice *string, wfs_text *scratch)
{
    if (!take(scanner, '"'))
        return fail(scanner, "a string was expected");
    const char *first = scanner->at;
    const char *at = skip_plain(first, scanner->end);
    bool escaped = false;
    for (; at < scanner->end && *at != '"' && (unsigned char)*at >= 0x20; at++) {
        if (*at == '\\' && at + 1 < scanner->end) {
            escaped = true;
            at++;
        }
    }
    scanner->at = at;
    if (at == scanner->end || *at != '"')
        return fail(scanner, "a string holds a control character");
    scanner->at++;
    *string = (wfs_slice){first, (size_t)(at - first)};
    return !escaped || !scratch || decode(scanner, string, scratch);
}

bool wfs_scan_member(wfs_scanner *scanner, wfs_slice *key, wfs_text *scratch)
{
    return step(scanner, '}') && wfs_scan_string(scanner, key, scratch) &&
           (take(scanner, ':') || fail(scanner, "a colon was expected"));
}

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static inline bool in_scalar(const wfs_scanner *scanner)
{
    if (scanner->at == scanner->end)
        return false;
    char c = *scanner->at;
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '-' ||
           c == '+' || c == '.';
}

bool wfs_scan_unsigned(wfs_scanner *scanner, uint64_t *number)
{
    static const char expected[] = "a whole number that is not negative was expected";
    if (!is_digit(peek(scanner)))
        return fail(scanner, expected);
    uint64_t value = 0;
    const char *at = scanner->at;
    while (at < scanner->end && is_digit(*at) && !__builtin_mul_overflow(value, 10, &value) &&
           !__builtin_add_overflow(value, (unsigned)(*at - '0'), &value))
        at++;
    scanner->at = at;
    *number = value;
    return !in_scalar(scanner) ||
           fail(scanner, is_digit(*at) ? "a number overflows 64 bits" : expected);
}

static bool skip(wfs_scanner *scanner, unsigned depth)
{
    wfs_slice ignored;
    char first = wfs_scan_peek(scanner);
    if (first == '"')
        return wfs_scan_string(scanner, &ignored, NULL);
    if (first != '{' && first != '[') {
        if (scanner->problem || !in_scalar(scanner))
            return fail(scanner, "a value was expected");
        while (in_scalar(scanner))
            scanner->at++;
        return true;
    }
    if (depth == WFS_JSON_MAX_DEPTH)
        return fail(scanner, "values are nested more than 128 deep");
    wfs_scan_open(scanner, first);
    while (first == '{' ? wfs_scan_member(scanner, &ignored, NULL) : wfs_scan_element(scanner))
        skip(scanner, depth + 1);
    return !scanner->problem;
}

bool wfs_scan_skip(wfs_scanner *scanner, wfs_slice *raw)
{
    wfs_scan_peek(scanner);
    const char *first = scanner->at;
    bool skipped = skip(scanner, 0);
    if (raw)
        *raw = (wfs_slice){first, (size_t)(scanner->at - first)};
    return skipped;
}

/* DEL is the one control character that jansson leaves as it is. */
void wfs_json_add_dumped(wfs_text *out, const char *dumped)
{
    for (const char *c = dumped; c && *c; c++) {
        if (*c == 0x7f)
            wfs_text_puts(out, "\\u007f");
        else
            wfs_text_add(out, c, 1);
    }
}

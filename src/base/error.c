#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/text.h"

/* Copies the characters of TEXT, escaped, while they fit; returns the end of the output. */
static char *escape_into(char *out, const char *limit, const char *text)
{
    for (size_t left = strlen(text); left > 0;) {
        size_t n = wfs_printable_length(text, left);
        if (out + (n ? n : 4) >= limit)
            break;
        if (n)
            out = mempcpy(out, text, n);
        else
            out += snprintf(out, 5, "\\x%02x", (unsigned char)*text);
        n += !n;
        text += n;
        left -= n;
    }
    *out = '\0';
    return out;
}

/* The last part of TEXT that takes at most ROOM bytes once escaped. */
static const char *tail_that_fits(const char *text, size_t room)
{
    size_t length = strlen(text);
    size_t escaped = 0;
    for (size_t at = 0, n; at < length; at += n + !n) {
        n = wfs_printable_length(text + at, length - at);
        escaped += n ? n : 4;
    }
    size_t at = 0;
    for (size_t n; escaped > room; at += n + !n) {
        n = wfs_printable_length(text + at, length - at);
        escaped -= n ? n : 4;
    }
    return text + at;
}

static void format_message(char out[WFS_MESSAGE_SIZE], const char *format, va_list arguments)
{
    char brief[WFS_MESSAGE_SIZE];
    WFS_AUTOFREE char *full = NULL;
    int saved = errno;
    va_list again;
    va_copy(again, arguments);
    if (vsnprintf(brief, sizeof(brief), format, arguments) >= (int)sizeof(brief)) {
        errno = saved;
        if (vasprintf(&full, format, again) < 0)
            full = NULL;
    }
    va_end(again);

    /* The file stands at the start and the cause at the end, so the middle is what can go. */
    const char *text = full ? full : brief;
    if (tail_that_fits(text, WFS_MESSAGE_SIZE - 1) != text) {
        char *cut = stpcpy(escape_into(out, out + WFS_MESSAGE_SIZE / 2, text), "...");
        escape_into(cut, out + WFS_MESSAGE_SIZE, tail_that_fits(text, WFS_MESSAGE_SIZE / 2 - 4));
    } else {
        escape_into(out, out + WFS_MESSAGE_SIZE, text);
    }
    errno = saved;
}

void wfs_error_set(wfs_error *error, int code, const char *format, ...)
{
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    format_message(error->message, format, arguments);
    va_end(arguments);
    error->code = code > 0 ? code : EIO;
}

void wfs_log(const char *format, ...)
{
    char line[WFS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    format_message(line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "weightfs: %s\n", line);
}

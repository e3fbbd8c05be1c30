#include "format/derived/among.h"

#include <strings.h>

static bool is_word(wfs_slice text, wfs_slice word)
{
    bool starts_anywhere = word.bytes[0] == '*';
    bool ends_anywhere = word.bytes[word.length - 1] == '*';
    if (starts_anywhere && word.length == 1)
        return true;
    size_t length = word.length - starts_anywhere - ends_anywhere;
    if (length > text.length)
        return false;
    size_t spare = text.length - length;
    for (size_t at = ends_anywhere ? 0 : spare; at <= (starts_anywhere ? spare : 0); at++)
        if (strncasecmp(text.bytes + at, word.bytes + starts_anywhere, length) == 0)
            return true;
    return false;
}

bool wfs_is_among(wfs_slice text, const char *words)
{
    for (size_t length; *(words += strspn(words, " ")); words += length) {
        length = strcspn(words, " ");
        if (is_word(text, (wfs_slice){words, length}))
            return true;
    }
    return false;
}

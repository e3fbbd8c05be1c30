#include "format/names.h"

#include <inttypes.h>

#include "base/size.h"

#define HASH_SUFFIX_LENGTH 17

bool wfs_name_is_plain(const char *name, size_t length)
{
    bool is_plain = length && *name != '.' && *name != '-';
    for (size_t at = 0; at < length; at++)
        is_plain &= (name[at] >= ' ') & (name[at] <= '~') & (name[at] != '%') & (name[at] != '/');
    return is_plain;
}

void wfs_name_escape(wfs_text *out, const char *name, size_t length)
{
    size_t plain = 0;
    for (size_t at = 0; at < length;) {
        char c = name[at];
        size_t n = wfs_printable_length(name + at, length - at);
        if (n && c != '%' && c != '/' && (at > 0 || (c != '.' && c != '-'))) {
            at += n;
            continue;
        }
        wfs_text_add(out, name + plain, at - plain);
        wfs_text_printf(out, "%%%02X", (unsigned char)c);
        plain = ++at;
    }
    wfs_text_add(out, name + plain, length - plain);
    wfs_text_add(out, "%", length == 0);
}

static size_t boundary_before(const char *name, size_t length, size_t limit)
{
    if (length <= limit)
        return length;
    size_t cut = limit;
    while (cut > 0 && (name[cut] & 0xc0) == 0x80)
        cut--;
    for (size_t back = 1; back <= wfs_min(cut, 2); back++)
        if (name[cut - back] == '%')
            return cut - back;
    return cut;
}

static bool fits(const wfs_text *text, size_t limit, const wfs_table *taken)
{
    return text->failed ||
           (text->length <= limit && wfs_table_get(taken, text->data, text->length) == WFS_ABSENT);
}

void wfs_name_fit(wfs_text *text, size_t limit, const wfs_table *taken)
{
    if (fits(text, limit, taken))
        return;
    uint64_t hash = wfs_hash(0, text->data, text->length);
    size_t kept = boundary_before(text->data, text->length, limit - HASH_SUFFIX_LENGTH);
    do {
        text->length = kept;
        wfs_text_printf(text, "~%016" PRIx64, hash);
        /* Mixing in the count keeps a thousand equal names from walking one chain of hashes. */
        hash = wfs_hash_number(hash, taken->count);
    } while (!fits(text, limit, taken));
}

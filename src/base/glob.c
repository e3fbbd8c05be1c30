#include "base/glob.h"

#include "base/size.h"

/* The length of the bracket expression at AT, or 0 if it has no end and so is an ordinary `[`. */
static size_t bracket_length(const char *at, const char *end)
{
    const char *first = at + 1;
    first += first < end && (*first == '!' || *first == '^');
    const char *last = first + 1 < end ? memchr(first + 1, ']', (size_t)(end - first - 1)) : NULL;
    return *at == '[' && last ? (size_t)(last + 1 - at) : 0;
}

/* The bytes at AT that belong together, so that a star among them is an ordinary character. */
static size_t element_length(const char *at, const char *end)
{
    if (*at == '\\' && at + 1 < end)
        return 2;
    if (*at == '[')
        return wfs_max(bracket_length(at, end), 1);
    return 1;
}

bool wfs_glob_parse(wfs_glob *glob, wfs_slice pattern)
{
    const char *end = pattern.bytes + pattern.length;
    const char *start = pattern.bytes;
    glob->stars = 0;
    glob->meter = NULL;
    for (const char *at = start; at < end; at += element_length(at, end)) {
        if (*at != '*')
            continue;
        if (glob->stars == WFS_MAX_STARS)
            return false;
        glob->pieces[glob->stars++] = (wfs_slice){start, (size_t)(at - start)};
        start = at + 1;
    }
    glob->pieces[glob->stars] = (wfs_slice){start, (size_t)(end - start)};
    return true;
}

/* Moves past a character, and returns a number that sorts as it does. */
static uint32_t take_character(const char **at, const char *end)
{
    size_t length = wfs_max(wfs_utf8_length(*at, (size_t)(end - *at)), 1);
    uint32_t number = 0;
    while (length--)
        number = number << 8 | (unsigned char)*(*at)++;
    return number;
}

static bool is_in_bracket(const char *at, const char *end, uint32_t character)
{
    bool is_negated = *at == '!' || *at == '^';
    bool is_in = false;
    for (at += is_negated; at < end;) {
        uint32_t low = take_character(&at, end);
        uint32_t high = low;
        if (at + 1 < end && *at == '-') {
            at++;
            high = take_character(&at, end);
        }
        is_in |= low <= character && character <= high;
    }
    return is_in != is_negated;
}

/* Where PIECE ends if it matches at AT; else NULL. Adds the bytes that it reads to COST. */
static const char *match_piece(wfs_slice piece, const char *at, const char *end, uint64_t *cost)
{
    const char *last = piece.bytes + piece.length;
    for (const char *p = piece.bytes; p < last;) {
        size_t bracket = 0;
        if (*p == '[') {
            bracket = bracket_length(p, last);
            *cost += bracket ? bracket : (size_t)(last - p);
        }
        ++*cost;
        if (at == end)
            return NULL;
        if (bracket || *p == '?') {
            uint32_t character = take_character(&at, end);
            if (bracket && !is_in_bracket(p + 1, p + bracket - 1, character))
                return NULL;
            p += wfs_max(bracket, 1);
            continue;
        }
        p += *p == '\\' && p + 1 < last;
        if (*p++ != *at++)
            return NULL;
    }
    return at;
}

/* Each piece after the first takes the last place that leaves room for those after it. */
static bool match(const wfs_glob *glob, wfs_slice name, wfs_slice *captures, uint64_t *cost)
{
    const char *end = name.bytes + name.length;
    const char *floor = match_piece(glob->pieces[0], name.bytes, end, cost);
    if (!floor || !glob->stars)
        return floor == end;
    const char *limit = end;
    for (size_t i = glob->stars; i > 0; i--) {
        const char *at = limit;
        const char *after;
        while (!(after = at < end && (*at & 0xc0) == 0x80 && at > floor
                             ? NULL
                             : match_piece(glob->pieces[i], at, limit, cost)) ||
               (i == glob->stars && after != end))
            if (at-- == floor)
                return false;
        if (captures && i < glob->stars)
            captures[i] = (wfs_slice){after, (size_t)(limit - after)};
        limit = at;
    }
    if (captures)
        captures[0] = (wfs_slice){floor, (size_t)(limit - floor)};
    return true;
}

bool wfs_glob_match(const wfs_glob *glob, wfs_slice name, wfs_slice captures[WFS_MAX_STARS])
{
    if (glob->meter && wfs_glob_meter_is_spent(glob->meter))
        return false;
    /* Whoever asks goes on to hash or copy the name. */
    uint64_t cost = name.length;
    bool is_match = match(glob, name, captures, &cost);
    if (glob->meter)
        wfs_glob_meter_add(glob->meter, cost);
    return is_match;
}

void wfs_glob_fill(wfs_text *out, const wfs_glob *glob, const wfs_slice *captures)
{
    for (size_t i = 0; i <= glob->stars; i++) {
        wfs_slice piece = glob->pieces[i];
        for (size_t at = 0; at < piece.length; at++) {
            at += piece.bytes[at] == '\\' && at + 1 < piece.length;
            wfs_text_add(out, piece.bytes + at, 1);
        }
        wfs_text_add(out, i < glob->stars ? captures[i].bytes : "",
                     i < glob->stars ? captures[i].length : 0);
    }
}

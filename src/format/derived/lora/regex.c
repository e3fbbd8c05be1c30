#include "format/derived/lora/regex.h"

#include "base/size.h"
#include "format/derived/effort.h"

#define MAX_NESTING 32
#define BYTES_IN_A_VISIT 8
/* More repeats than a name has places change nothing. */
#define ENDLESS (WFS_MAX_MATCHED + 1)

/* A set of ASCII characters, a bit for each. */
typedef wfs_places characters;

typedef struct matching {
    const char *at; /* in the pattern */
    wfs_slice name;
    size_t depth;
    uint64_t *visits;
    bool has_failed;
} matching;

static characters span(unsigned char first, unsigned char last)
{
    return (wfs_place(last) - wfs_place(first)) | wfs_place(last);
}

static characters word_characters(void)
{
    return span('0', '9') | span('A', 'Z') | span('a', 'z') | wfs_place('_');
}

static bool take(matching *m, const char *text)
{
    bool is_there = strncmp(m->at, text, strlen(text)) == 0;
    m->at += is_there ? strlen(text) : 0;
    return is_there;
}

/* Those among PLACES that come before a character of SET. */
static wfs_places before(const matching *m, characters set, wfs_places places)
{
    wfs_places found = 0;
    *m->visits += places ? m->name.length / BYTES_IN_A_VISIT : 0;
    for (size_t i = 0; i < m->name.length && places >> i; i++)
        found |= (set >> m->name.bytes[i] & 1) << i;
    return found & places;
}

/* A character, or what a backslash stands for. LITERAL is set to it, or to 0 for a class. */
static characters read_character(matching *m, unsigned char *literal)
{
    static const char classes[] = "dDwWsS";
    bool is_escaped = take(m, "\\");
    unsigned char next = (unsigned char)*m->at;
    *literal = 0;
    if (!next || next > INT8_MAX) {
        m->has_failed = true;
        return 0;
    }
    m->at++;
    if (!is_escaped || next == '_' || !(word_characters() >> next & 1))
        return wfs_place(*literal = next);
    const characters sets[] = {span('0', '9'), word_characters(), span(9, 13) | span(28, ' ')};
    const char *class = strchr(classes, next);
    if (!class) {
        m->has_failed = true;
        return 0;
    }
    characters set = sets[(class - classes) / 2];
    return (class - classes) % 2 ? ~set : set;
}

static characters read_class(matching *m)
{
    bool is_negated = take(m, "^");
    characters set = 0;
    do {
        unsigned char first;
        unsigned char last;
        ++*m->visits;
        set |= read_character(m, &first);
        if (strncmp(m->at, "-]", 2) != 0 && take(m, "-")) {
            read_character(m, &last);
            m->has_failed |= !first || first > last;
            set |= span(first, last);
        }
    } while (!m->has_failed && !take(m, "]"));
    return is_negated ? ~set : set;
}

static wfs_places follow_alternatives(matching *m, wfs_places places);

static wfs_places follow_group(matching *m, wfs_places places)
{
    m->has_failed |= ++m->depth > MAX_NESTING;
    places = follow_alternatives(m, places);
    m->has_failed |= !take(m, ")");
    m->depth--;
    return places;
}

/* Those among PLACES at which the group matches. */
static wfs_places look_ahead(matching *m, wfs_places places)
{
    const char *start = m->at;
    wfs_places found = follow_group(m, 0);
    for (size_t i = 0; i <= m->name.length && !m->has_failed; i++) {
        if (!(places & wfs_place(i)))
            continue;
        m->at = start;
        found |= follow_group(m, wfs_place(i)) ? wfs_place(i) : 0;
    }
    return found;
}

static wfs_places follow_atom(matching *m, wfs_places places)
{
    unsigned char literal;
    m->has_failed |= ++*m->visits > WFS_MAX_VISITS;
    if (take(m, "(?="))
        return look_ahead(m, places);
    if (take(m, "(?!"))
        return places & ~look_ahead(m, places);
    if (take(m, "(?:") || take(m, "("))
        return follow_group(m, places);
    if (take(m, "^"))
        return places & wfs_place(0);
    if (take(m, "$"))
        return places & wfs_place(m->name.length);
    if (take(m, "\\b")) {
        wfs_places words = before(m, word_characters(), ~(wfs_places)0);
        return places & (words ^ words << 1);
    }
    if (take(m, "."))
        return (places & (wfs_place(m->name.length) - 1)) << 1;
    if (take(m, "["))
        return before(m, read_class(m), places) << 1;
    m->has_failed |= strchr("*+?{", *m->at) != NULL;
    return before(m, read_character(m, &literal), places) << 1;
}

static size_t read_count(matching *m, size_t otherwise)
{
    size_t digits = strspn(m->at, "0123456789");
    size_t count = digits ? wfs_min(strtoul(m->at, NULL, 10), ENDLESS) : otherwise;
    m->at += digits;
    *m->visits += digits;
    return count;
}

/* False if no repeat follows. Whether it is lazy makes no difference to where it can end. */
static bool read_repeat(matching *m, size_t *least, size_t *most)
{
    *least = *m->at == '+';
    *most = *m->at == '?' ? 1 : ENDLESS;
    if (take(m, "{")) {
        m->has_failed |= *m->at == '}';
        *least = read_count(m, 0);
        *most = take(m, ",") ? read_count(m, ENDLESS) : *least;
        m->has_failed |= !take(m, "}") || *least > *most;
    } else if (!take(m, "*") && !take(m, "+") && !take(m, "?")) {
        return false;
    }
    take(m, "?");
    return true;
}

static wfs_places follow_repeated(matching *m, wfs_places places)
{
    const char *atom = m->at;
    wfs_places next = follow_atom(m, places);
    size_t least;
    size_t most;
    if (!read_repeat(m, &least, &most))
        return next;
    const char *end = m->at;
    wfs_places found = least ? 0 : places;
    for (size_t count = 1; count <= most && next & ~found && !m->has_failed; count++) {
        found |= count >= least ? next : 0;
        m->at = atom;
        next = follow_atom(m, next);
    }
    m->at = end;
    return found;
}

static wfs_places follow_alternatives(matching *m, wfs_places places)
{
    wfs_places found = 0;
    do {
        wfs_places reached = places;
        while (!m->has_failed && !strchr("|)", *m->at))
            reached = follow_repeated(m, reached);
        found |= reached;
        ++*m->visits;
    } while (take(m, "|"));
    return found;
}

int wfs_regex_check_name(wfs_slice name, wfs_error *error)
{
    bool is_usable = name.length <= WFS_MAX_MATCHED;
    for (size_t i = 0; is_usable && i < name.length; i++)
        is_usable = name.bytes[i] >= ' ' && name.bytes[i] <= '~';
    if (!is_usable)
        return wfs_fail(error, EIO, "a module's name may have only %d characters, all of ASCII",
                        WFS_MAX_MATCHED);
    return 0;
}

int wfs_regex_follow(const char *pattern, wfs_slice name, wfs_places *places, uint64_t *visits,
                     wfs_error *error)
{
    matching m = {pattern, name, .visits = visits};
    *places = follow_alternatives(&m, *places);
    if (*visits > WFS_MAX_VISITS)
        return wfs_fail(error, EIO, "its patterns take more steps than the limit of %d",
                        WFS_MAX_VISITS);
    if (m.has_failed || *m.at)
        return wfs_fail(error, EIO, "the regular expression %s is not understood", pattern);
    return 0;
}

#include "source/stores/hub/home.h"

#include <pwd.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/text.h"
#include "source/http/environment.h"

#define WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

/* Appends the home that "~" or "~user" stands for, and returns the rest of PATH. */
static const char *expand_home(wfs_text *out, const char *path)
{
    if (path[0] != '~')
        return path;
    const char *rest = strchrnul(path, '/');
    WFS_AUTOFREE char *user = strndup(path + 1, (size_t)(rest - path - 1));
    out->failed |= !user;
    const char *home = user && !*user ? getenv("HOME") : NULL;
    struct passwd entry;
    struct passwd *found = NULL;
    char strings[4096];
    if (user && *user)
        getpwnam_r(user, &entry, strings, sizeof(strings), &found);
    else if (!home)
        getpwuid_r(getuid(), &entry, strings, sizeof(strings), &found);
    if (found)
        home = found->pw_dir;
    if (!home)
        return path;
    wfs_text_puts(out, home);
    return rest;
}

/* Appends what "$NAME" or "${NAME}" at the start of TEXT stands for, and returns the rest. One that
 * is not set stays as it is. */
static const char *expand_variable(wfs_text *out, const char *text)
{
    const char *brace = text[1] == '{' ? strchr(text, '}') : NULL;
    const char *start = text + (brace ? 2 : 1);
    size_t length = brace ? (size_t)(brace - start) : strspn(start, WORD_CHARACTERS);
    const char *rest = brace ? brace + 1 : start + length;
    WFS_AUTOFREE char *name = strndup(start, length);
    out->failed |= !name;
    const char *value = name ? getenv(name) : NULL;
    if (value)
        wfs_text_puts(out, value);
    else
        wfs_text_add(out, text, (size_t)(rest - text));
    return rest;
}

/* As Python's expanduser and expandvars do; wordexp would also split words and remove quotes. */
static char *expand(const char *path, const char *suffix)
{
    WFS_AUTO(wfs_text) out = {0};
    for (const char *at = expand_home(&out, path); *at;) {
        if (*at == '$')
            at = expand_variable(&out, at);
        else
            wfs_text_add(&out, at++, 1);
    }
    wfs_text_puts(&out, suffix);
    return wfs_text_take(&out);
}

/* SUFFIX below the Hub's home. */
static char *in_home(const char *suffix)
{
    WFS_AUTOFREE char *home = NULL;
    if (wfs_getenv("HF_HOME"))
        home = expand(wfs_getenv("HF_HOME"), "");
    else if (wfs_getenv("XDG_CACHE_HOME"))
        home = expand(wfs_getenv("XDG_CACHE_HOME"), "/huggingface");
    else
        home = expand("~", "/.cache/huggingface");
    /* huggingface_hub expands a default a second time. */
    return home ? expand(home, suffix) : NULL;
}

char *wfs_hub_cache_path(void)
{
    const char *set = wfs_getenv("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    return set ? expand(set, "") : in_home("/hub");
}

char *wfs_hub_token_path(void)
{
    const char *set = wfs_getenv("HF_TOKEN_PATH");
    return set ? expand(set, "") : in_home("/token");
}

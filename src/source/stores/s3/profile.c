#include "source/stores/s3/profile.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "source/http/environment.h"
#include "source/stores/secret.h"

void wfs_profile_clear(wfs_profile *profile)
{
    wfs_text_clear(&profile->settings);
}

const char *wfs_profile_get(const wfs_profile *profile, const char *variable, const char *key)
{
    if (variable && wfs_getenv(variable))
        return wfs_getenv(variable);
    const char *at = profile->settings.data;
    for (size_t used = 0; used < profile->settings.length;) {
        const char *value = at + used + strlen(at + used) + 1;
        if (strcasecmp(at + used, key) == 0)
            return value;
        used = (size_t)(value - at) + strlen(value) + 1;
    }
    return NULL;
}

/* HEADING follows the "[". The config says [KIND NAME], and the credentials, with no KIND, [NAME].
 */
static bool is_section(char *heading, const char *kind, const char *name)
{
    heading[strcspn(heading, "]")] = '\0';
    heading = wfs_trim(heading);
    if (!kind || (strcmp(heading, "default") == 0 && strcmp(kind, "profile") == 0))
        return strcmp(heading, name) == 0;
    if (strncmp(heading, kind, strlen(kind)) != 0 || !isblank((unsigned char)heading[strlen(kind)]))
        return false;
    char *rest = wfs_trim(heading + strlen(kind));
    if (*rest == '"' || *rest == '\'') {
        *strchrnul(rest + 1, *rest) = '\0';
        rest++;
    }
    return strcmp(rest, name) == 0;
}

/* Takes TEXT apart. Returns whether it has the section. */
static bool add_section(wfs_text *settings, char *text, const char *kind, const char *name)
{
    bool is_found = false;
    bool is_inside = false;
    const char *outer = NULL; /* a key without a value, and how far it is indented */
    size_t outer_indent = 0;
    char *rest;
    for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
        size_t indent = strspn(line, " \t");
        line += indent;
        if (*line == '[') {
            is_inside = is_section(line + 1, kind, name);
            is_found |= is_inside;
            outer = NULL;
            continue;
        }
        char *separator = strpbrk(line, "=:");
        if (!is_inside || !separator || *line == '#' || *line == ';')
            continue;
        *separator = '\0';
        const char *key = wfs_trim(line);
        const char *value = wfs_trim(separator + 1);
        if (indent <= outer_indent)
            outer = NULL;
        if (*value && outer) {
            wfs_text_printf(settings, "%s.%s%c%s%c", outer, key, 0, value, 0);
        } else if (*value) {
            wfs_text_printf(settings, "%s%c%s%c", key, 0, value, 0);
        } else if (!outer) {
            outer = key;
            outer_indent = indent;
        }
    }
    return is_found;
}

static int read_section(wfs_profile *profile, const char *kind, const char *name, bool *is_found,
                        wfs_error *error)
{
    const char *set = wfs_getenv(kind ? "AWS_CONFIG_FILE" : "AWS_SHARED_CREDENTIALS_FILE");
    if (!set)
        set = kind ? "~/.aws/config" : "~/.aws/credentials";
    bool is_in_home = strncmp(set, "~/", 2) == 0;
    if (is_in_home && !wfs_getenv("HOME"))
        return 0;
    WFS_AUTOFREE char *path =
        is_in_home ? wfs_format("%s%s", wfs_getenv("HOME"), set + 1) : strdup(set);
    if (!path)
        return wfs_fail_memory(error);
    WFS_AUTO(wfs_text) text = {0};
    int result = wfs_read_small_file(path, &text, error);
    if (result == -ENOENT || result == -ENOTDIR)
        return 0;
    WFS_TRY(result);
    *is_found |= add_section(&profile->settings, text.data, kind, name);
    return profile->settings.failed ? wfs_fail_memory(error) : 0;
}

int wfs_profile_read(wfs_profile *profile, wfs_error *error)
{
    const char *chosen = wfs_getenv("AWS_PROFILE", "AWS_DEFAULT_PROFILE");
    const char *name = chosen ? chosen : "default";
    snprintf(profile->name, sizeof(profile->name), "%s", name);
    bool is_found = false;
    WFS_TRY(read_section(profile, NULL, name, &is_found, error));
    profile->has_credentials_file_keys = wfs_profile_get(profile, NULL, "aws_access_key_id");
    WFS_TRY(read_section(profile, "profile", name, &is_found, error));
    if (chosen && !is_found)
        return wfs_fail(error, EINVAL,
                        "AWS_PROFILE=%s: AWS's config and credentials have no such profile",
                        chosen);
    const char *services = wfs_profile_get(profile, NULL, "services");
    if (!services)
        return 0;
    WFS_AUTOFREE char *copy = strdup(services);
    return copy ? read_section(profile, "services", copy, &is_found, error)
                : wfs_fail_memory(error);
}

#include "base/path.h"

#include <string.h>

#include "base/text.h"

char *wfs_path_join(const char *directory, const char *name)
{
    return wfs_format("%s%s%s", directory, wfs_has_suffix(directory, "/") ? "" : "/", name);
}

bool wfs_path_within(const char *inner, const char *outer)
{
    size_t length = strcmp(outer, "/") == 0 ? 0 : strlen(outer);
    return strncmp(inner, outer, length) == 0 && (inner[length] == '\0' || inner[length] == '/');
}

#include "base/path.h"

#include <string.h>

#include "base/text.h"

char *wfs_path_join(const char *directory, const char *name)
{
    return wfs_format("%s%s%s", directory, wfs_has_suffix(directory, "/") ? "" : "/", name);
}

char *wfs_path_from(const char *directory, const char *name)
{
    size_t length = directory[1] ? strlen(directory) : 0;
    for (; length && strncmp(name, "../", 3) == 0; name += 3)
        length = (size_t)((const char *)memrchr(directory, '/', length) - directory);
    return wfs_format("%.*s/%s", (int)length, directory, name);
}

char *wfs_path_parent(const char *path)
{
    const char *slash = strrchr(path, '/');
    if (!slash)
        return strdup(".");
    return strndup(path, slash > path ? (size_t)(slash - path) : 1);
}

const char *wfs_path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

wfs_slice wfs_path_undotted(wfs_slice name)
{
    while (name.length > 2 && wfs_slice_starts(name, "./"))
        name = (wfs_slice){name.bytes + 2, name.length - 2};
    return name;
}

bool wfs_path_within(const char *inner, const char *outer)
{
    size_t length = strcmp(outer, "/") == 0 ? 0 : strlen(outer);
    return strncmp(inner, outer, length) == 0 && (inner[length] == '\0' || inner[length] == '/');
}

#include "os/beside.h"

#include <dlfcn.h>
#include <libgen.h>
#include <link.h>

#include "base/cleanup.h"
#include "base/path.h"

char *wfs_beside_us(const char *name)
{
    static const char anchor;
    Dl_info info;
    struct link_map *module;
    if (!dladdr1(&anchor, &info, (void **)&module, RTLD_DL_LINKMAP))
        return NULL;
    WFS_AUTOFREE char *real = realpath(module->l_name[0] ? module->l_name : "/proc/self/exe", NULL);
    return real ? wfs_path_join(dirname(real), name) : NULL;
}

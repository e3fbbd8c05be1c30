/* Comparing and naming devices. */
#include <stdio.h>
#include <string.h>

#include "backend/backend.h"

bool wfs_device_is_valid(const wfs_device *device)
{
    return device->type <= WFS_DEVICE_CUDA && !device->reserved;
}

bool wfs_device_equal(const wfs_device *a, const wfs_device *b)
{
    return a->type == b->type &&
           (a->type != WFS_DEVICE_CUDA || memcmp(a->uuid, b->uuid, sizeof(a->uuid)) == 0);
}

wfs_device_text wfs_device_name(const wfs_device *device)
{
    if (device->type != WFS_DEVICE_CUDA)
        return (wfs_device_text){"cpu"};
    wfs_device_text name = {"GPU"};
    char *out = name.text + strlen(name.text);
    for (size_t i = 0; i < sizeof(device->uuid); i++) {
        bool group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        out += snprintf(out, 4, "%s%02x", group ? "-" : "", device->uuid[i]);
    }
    return name;
}

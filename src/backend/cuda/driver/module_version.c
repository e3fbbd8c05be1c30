#include "backend/cuda/driver/module_version.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define VERSION_FILE "/proc/driver/nvidia/version"
/* For tests, whose driver has no kernel module; no part of the interface. */
#define VERSION_FILE_VARIABLE "WEIGHTFS_MODULE_VERSION_FILE"
#define FIRST_SAFE_MAJOR 570

/* The words before the version differ between the open module and the proprietary one. */
static long major_in(const char *line)
{
    for (const char *space = line; (space = strchr(space, ' ')); space++) {
        char *end;
        long number = strtol(space, &end, 10);
        if (*end == '.')
            return number;
    }
    return 0;
}

bool wfs_module_spares_files(void)
{
    const char *path = secure_getenv(VERSION_FILE_VARIABLE);
    FILE *file = fopen(path ? path : VERSION_FILE, "re");
    if (!file)
        return false;
    char line[256];
    bool is_safe = fgets(line, sizeof(line), file) && major_in(line) >= FIRST_SAFE_MAJOR;
    fclose(file);
    return is_safe;
}

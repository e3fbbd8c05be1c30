#include "os/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"

#define ROOT "/sys/fs/cgroup"

/* Reads "LIMIT", or "QUOTA PERIOD" as their quotient. */
static uint64_t read_limit(const char *directory, const char *name)
{
    char text[PATH_MAX + 64];
    snprintf(text, sizeof(text), "%s/%s", directory, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return UINT64_MAX;
    bool found = fgets(text, sizeof(text), file) && text[0] >= '0' && text[0] <= '9';
    fclose(file);
    if (!found)
        return UINT64_MAX;
    char *rest;
    uint64_t limit = strtoull(text, &rest, 10);
    return wfs_divide_up(limit, wfs_max(strtoull(rest, NULL, 10), 1));
}

/* CONTROLLER is "" for the unified hierarchy, or the name of a version 1 controller. */
static uint64_t tightest(const char *controller, const char *name)
{
    char marker[32];
    char line[PATH_MAX - 64];
    char directory[PATH_MAX] = ROOT;
    snprintf(marker, sizeof(marker), ":%s:/", controller);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof(line), groups)) {
        line[strcspn(line, "\n")] = '\0';
        const char *found = strstr(line, marker);
        if (found)
            snprintf(directory, sizeof(directory), ROOT "/%s/%s", controller,
                     found + strlen(marker));
    }
    if (groups)
        fclose(groups);

    uint64_t limit = UINT64_MAX;
    for (; strlen(directory) >= strlen(ROOT); *strrchr(directory, '/') = '\0')
        limit = wfs_min(limit, read_limit(directory, name));
    return limit;
}

uint64_t wfs_cgroup_memory(void)
{
    return wfs_min(tightest("", "memory.max"), tightest("memory", "memory.limit_in_bytes"));
}

uint64_t wfs_cgroup_processors(void)
{
    return tightest("", "cpu.max");
}

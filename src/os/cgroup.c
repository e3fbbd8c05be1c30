#include "os/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/size.h"

#define ROOT "/sys/fs/cgroup"
#define TRUST 0.1 /* seconds */

/* The first two numbers of a file; false if it starts with none, as "max" and "-1" do. */
static bool read_numbers(const char *directory, const char *name, uint64_t numbers[2])
{
    char text[PATH_MAX + 64];
    snprintf(text, sizeof(text), "%s/%s", directory, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return false;
    bool found = fgets(text, sizeof(text), file) && text[0] >= '0' && text[0] <= '9';
    fclose(file);
    char *rest = text;
    for (size_t i = 0; found && i < 2; i++)
        numbers[i] = strtoull(rest, &rest, 10);
    return found;
}

/* From a group's file NAME, and another one that it needs. */
typedef uint64_t limit_reader(const char *directory, const char *name, const char *other);

/* Reads "LIMIT", or a quota over its period, which follows it or stands in the file PERIOD. Whole
 * processors only: a thread that runs on a fraction gets them all throttled. */
static uint64_t read_limit(const char *directory, const char *name, const char *period)
{
    uint64_t limit[2];
    uint64_t divisor[2];
    if (!read_numbers(directory, name, limit) ||
        (period && !read_numbers(directory, period, divisor)))
        return UINT64_MAX;
    return limit[0] / wfs_max(period ? divisor[0] : limit[1], 1);
}

/* The page cache that the group could give up. Version 1 has each figure twice, and last with the
 * groups below. */
static uint64_t read_file_pages(const char *directory)
{
    char text[PATH_MAX + 64];
    snprintf(text, sizeof(text), "%s/memory.stat", directory);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    uint64_t active = 0;
    uint64_t inactive = 0;
    while (fgets(text, sizeof(text), file)) {
        const char *figure = strstr(text, "active_file ");
        if (!figure)
            continue;
        uint64_t *which = strstr(text, "inactive") ? &inactive : &active;
        *which = strtoull(figure + strlen("active_file "), NULL, 10);
    }
    fclose(file);
    return active + inactive;
}

static uint64_t read_available(const char *directory, const char *name, const char *usage)
{
    uint64_t limit = read_limit(directory, name, NULL);
    uint64_t used[2];
    if (limit == UINT64_MAX || !read_numbers(directory, usage, used))
        return limit;
    return wfs_sub_sat(limit, wfs_sub_sat(used[0], read_file_pages(directory)));
}

/* The group's path in a line of /proc/self/cgroup, "ID:CONTROLLER,...:PATH", if it names ours. */
static const char *group_in(char *line, const char *controller)
{
    strsep(&line, ":");
    char *names = strsep(&line, ":");
    for (const char *name; line && (name = strsep(&names, ","));)
        if (strcmp(name, controller) == 0)
            return strsep(&line, "\n");
    return NULL;
}

/* CONTROLLER is "" for the unified hierarchy, or the name of a version 1 controller. A container
 * may see the host's path for its group, of which only the root then exists. */
static uint64_t tightest(const char *controller, limit_reader *read, const char *name,
                         const char *other)
{
    char line[PATH_MAX - 64];
    char directory[PATH_MAX] = "";
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof(line), groups)) {
        const char *group = group_in(line, controller);
        if (group)
            snprintf(directory, sizeof(directory), ROOT "/%s%s", controller, group);
    }
    if (groups)
        fclose(groups);

    uint64_t limit = UINT64_MAX;
    for (; strlen(directory) >= strlen(ROOT); *strrchr(directory, '/') = '\0')
        limit = wfs_min(limit, read(directory, name, other));
    return limit;
}

uint64_t wfs_cgroup_memory(void)
{
    return wfs_min(tightest("", read_limit, "memory.max", NULL),
                   tightest("memory", read_limit, "memory.limit_in_bytes", NULL));
}

uint64_t wfs_cgroup_available_memory(void)
{
    uint64_t unified = wfs_min(tightest("", read_available, "memory.max", "memory.current"),
                               tightest("", read_available, "memory.high", "memory.current"));
    return wfs_min(unified, tightest("memory", read_available, "memory.limit_in_bytes",
                                     "memory.usage_in_bytes"));
}

/* Reading them takes as long as copying a few MiB, and a program may copy one tensor at a time. */
uint64_t wfs_cgroup_processors(void)
{
    static _Atomic uint64_t count;
    static _Atomic double trusted_until;
    if (wfs_now() > trusted_until) {
        count = wfs_min(tightest("", read_limit, "cpu.max", NULL),
                        tightest("cpu", read_limit, "cpu.cfs_quota_us", "cpu.cfs_period_us"));
        trusted_until = wfs_now() + TRUST;
    }
    return count;
}

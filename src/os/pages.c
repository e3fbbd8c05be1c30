#include "os/pages.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

uint64_t wfs_mapping_size(uint64_t len)
{
    return wfs_round_up(len, (uint64_t)sysconf(_SC_PAGESIZE));
}

uint64_t wfs_copy_size(uint64_t len)
{
    return len < WFS_HUGE_PAGE ? wfs_mapping_size(len) : wfs_round_up(len, WFS_HUGE_PAGE);
}

void *wfs_pages_new(uint64_t length)
{
    uint64_t size = wfs_copy_size(length);
    uint64_t slack = size < WFS_HUGE_PAGE ? 0 : WFS_HUGE_PAGE;
    if (size > SIZE_MAX - slack)
        return NULL;
    char *raw =
        mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (raw == MAP_FAILED)
        return NULL;
    if (!slack)
        return raw;

    uint64_t head = wfs_round_up((uintptr_t)raw, WFS_HUGE_PAGE) - (uintptr_t)raw;
    if (head)
        munmap(raw, head);
    munmap(raw + head + size, slack - head);
    madvise(raw + head, size, MADV_HUGEPAGE);
    return raw + head;
}

void wfs_pages_free(void *pages, uint64_t length)
{
    if (pages)
        munmap(pages, wfs_copy_size(length));
}

uint64_t wfs_available_memory(void)
{
    static const char key[] = "MemAvailable:";
    FILE *file = fopen("/proc/meminfo", "re");
    if (!file)
        return 0;
    uint64_t kib = 0;
    for (char line[128]; !kib && fgets(line, sizeof(line), file);)
        kib = strncmp(line, key, strlen(key)) == 0 ? strtoull(line + strlen(key), NULL, 10) : 0;
    fclose(file);
    return kib * WFS_KIB;
}

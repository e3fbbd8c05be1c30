#include "os/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "base/cleanup.h"
#include "base/size.h"

/* PROCMAP_QUERY of Linux 6.11, which older headers lack. */
typedef struct map_query {
    uint64_t size;
    uint64_t flags;
    uint64_t address;
    uint64_t start;
    uint64_t end;
    uint64_t rights;
    uint64_t page_size;
    uint64_t offset;
    uint64_t inode;
    uint32_t major;
    uint32_t minor;
    uint32_t name_size;
    uint32_t build_id_size;
    uint64_t name;
    uint64_t build_id;
} map_query;
#define MAP_QUERY _IOWR('f', 17, map_query)
#define QUERY_READABLE 1
#define QUERY_SHARED 8

/* Of an entry in /proc/self/pagemap. */
#define PAGE_IN_USE ((uint64_t)3 << 62) /* present, or swapped out */
#define PAGE_OF_FILE ((uint64_t)1 << 61)
#define ENTRIES_AT_ONCE 2048

/* START-END RIGHTS OFFSET MAJOR:MINOR INODE PATH */
static void parse_line(char *at, wfs_mapping *mapping)
{
    mapping->start = strtoull(at, &at, 16);
    mapping->end = strtoull(at + 1, &at, 16);
    mapping->is_readable = at[1] == 'r';
    mapping->is_shared = at[4] == 's';
    mapping->offset = strtoull(at + 5, &at, 16);
    unsigned major = (unsigned)strtoul(at, &at, 16);
    mapping->device = makedev(major, (unsigned)strtoul(at + 1, &at, 16));
    mapping->inode = strtoull(at, &at, 10);
    at += strspn(at, " ");
    snprintf(mapping->path, sizeof(mapping->path), "%.*s", (int)strcspn(at, "\n"), at);
}

/* The kernel writes out every mapping below ADDRESS, which takes a hundred times as long. */
static bool read_lines(FILE *maps, uint64_t address, wfs_mapping *mapping)
{
    WFS_AUTOFREE char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, maps) > 0;) {
        char *dash;
        if (address < strtoull(line, &dash, 16))
            break;
        if (address < strtoull(dash + 1, NULL, 16)) {
            parse_line(line, mapping);
            return true;
        }
    }
    return false;
}

bool wfs_mapping_find(uint64_t address, wfs_mapping *mapping)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    *mapping = (wfs_mapping){0};
    map_query query = {.size = sizeof(query),
                       .address = address,
                       .name_size = sizeof(mapping->path),
                       .name = (uintptr_t)mapping->path};
    bool is_found = ioctl(fileno(maps), MAP_QUERY, &query) == 0;
    if (is_found) {
        mapping->start = query.start;
        mapping->end = query.end;
        mapping->offset = query.offset;
        mapping->device = makedev(query.major, query.minor);
        mapping->inode = query.inode;
        mapping->is_readable = query.rights & QUERY_READABLE;
        mapping->is_shared = query.rights & QUERY_SHARED;
    } else if (errno != ENOENT) {
        is_found = read_lines(maps, address, mapping);
    }
    fclose(maps);
    return is_found;
}

bool wfs_mapping_is_of(const wfs_mapping *mapping, int fd)
{
    struct stat status;
    if (fstat(fd, &status) == 0 && status.st_dev == mapping->device)
        return status.st_ino == mapping->inode;
    /* Then let /proc name FD's file in its own way. */
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, fd, 0);
    if (page == MAP_FAILED)
        return false;
    wfs_mapping ours;
    bool is_found = wfs_mapping_find((uintptr_t)page, &ours);
    munmap(page, 1);
    return is_found && ours.device == mapping->device && ours.inode == mapping->inode &&
           strcmp(ours.path, mapping->path) == 0;
}

int wfs_has_private_pages(uint64_t address, uint64_t length)
{
    WFS_AUTOCLOSE int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    uint64_t size = (uint64_t)getpagesize();
    uint64_t entries[ENTRIES_AT_ONCE];
    for (uint64_t page = address / size, end = wfs_divide_up(address + length, size); page < end;) {
        ssize_t got = pread(fd, entries, wfs_min(end - page, ENTRIES_AT_ONCE) * sizeof(*entries),
                            (off_t)(page * sizeof(*entries)));
        if (got < (ssize_t)sizeof(*entries))
            return -EIO;
        for (size_t i = 0; i < (size_t)got / sizeof(*entries); i++, page++)
            if (entries[i] & PAGE_IN_USE && !(entries[i] & PAGE_OF_FILE))
                return 1;
    }
    return 0;
}

/* A kernel that does not tell says that even a page far past the end is cached. */
bool wfs_is_cache_visible(int fd, uint64_t size)
{
    off_t past = (off_t)(wfs_round_up(size, WFS_GIB) + WFS_GIB);
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, past);
    if (page == MAP_FAILED)
        return false;
    unsigned char state;
    bool tells = mincore(page, 1, &state) == 0 && !(state & 1);
    munmap(page, 1);
    return tells;
}

#include "ctl/commands/page_cache.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "base/size.h"

/* A header that the daemon has just read again does not make a file cached. */
#define MAX_LEFT 0.01

/* SOURCE is held. A remote one that has no whole copy counts as not cached. */
static int count_pages(wfs_source *source, uint64_t *cached, uint64_t *all, wfs_error *error)
{
    uint64_t size = wfs_source_size(source);
    uint64_t pages = wfs_divide_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
    int fd = wfs_source_descriptor(source);
    *all += pages;
    if (!pages || fd < 0)
        return 0;
    WFS_AUTOFREE unsigned char *states = calloc(pages, 1);
    void *mapping = states ? mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (mapping == MAP_FAILED)
        return wfs_fail(error, errno, "%s: %m", wfs_source_path(source));
    int result = mincore(mapping, size, states) < 0
                     ? wfs_fail(error, errno, "%s: mincore: %m", wfs_source_path(source))
                     : 0;
    munmap(mapping, size);
    for (uint64_t i = 0; i < pages; i++)
        *cached += states[i] & 1;
    return result;
}

int wfs_cached_part(const wfs_manifest *manifest, double *part, wfs_error *error)
{
    uint64_t cached = 0;
    uint64_t all = 0;
    for (size_t i = 0; i < manifest->source_count; i++) {
        WFS_TRY(wfs_source_hold(manifest->sources[i], error));
        int result = count_pages(manifest->sources[i], &cached, &all, error);
        wfs_source_release(manifest->sources[i]);
        WFS_TRY(result);
    }
    *part = all ? (double)cached / (double)all : 0;
    return 0;
}

int wfs_drop_cached(const wfs_manifest *manifest, wfs_error *error)
{
    for (size_t i = 0; i < manifest->source_count; i++) {
        const char *path = wfs_source_path(manifest->sources[i]);
        WFS_AUTOCLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (fd < 0)
            return wfs_fail(error, errno, "%s: %m", path);
        /* Dirty pages are not dropped. Whether either call worked shows in the count below. */
        fdatasync(fd);
        posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    }
    double part;
    WFS_TRY(wfs_cached_part(manifest, &part, error));
    if (part > MAX_LEFT)
        return wfs_fail(error, EBUSY,
                        "%s: %.0f%% stays in the page cache: it is on tmpfs, or mapped by a "
                        "process, or another user's, whose pages always appear cached",
                        wfs_source_path(manifest->sources[0]), part * 100);
    return 0;
}

/* Device memory as memfds. It is in use while any process has a descriptor for it, as a real
 * virtual-memory allocation is, so free memory is found by looking through /proc. */
#include <glob.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "fake.h"

#define NAME_SIZE 128

static void name_storage(char name[NAME_SIZE], const char *prefix, int gpu)
{
    const char *machine = getenv("WFS_FAKE_MACHINE");
    snprintf(name, NAME_SIZE, "%sgpu-%.64s-%d.", prefix, machine ? machine : "", gpu);
}

static bool links_to_storage(const char *path, int gpu)
{
    char name[NAME_SIZE];
    char target[NAME_SIZE] = "";
    name_storage(name, "/memfd:", gpu);
    return readlink(path, target, sizeof(target) - 1) > 0 &&
           strncmp(target, name, strlen(name)) == 0;
}

bool storage_is_of(int fd, int gpu)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return links_to_storage(path, gpu);
}

size_t storage_total(void)
{
    return (size_t)setting("WFS_FAKE_MEMORY", 4LL << 30);
}

static int compare_inodes(const void *a, const void *b)
{
    return *(const ino_t *)a != *(const ino_t *)b;
}

size_t storage_free(int gpu)
{
    glob_t found;
    if (glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &found) != 0)
        return storage_total();
    WFS_AUTOFREE ino_t *seen = calloc(found.gl_pathc, sizeof(*seen));
    size_t count = 0;
    size_t used = 0;
    for (size_t i = 0; seen && i < found.gl_pathc; i++) {
        struct stat status;
        size_t before = count;
        if (!links_to_storage(found.gl_pathv[i], gpu) || stat(found.gl_pathv[i], &status) < 0)
            continue;
        lsearch(&status.st_ino, seen, &count, sizeof(*seen), compare_inodes);
        if (count > before)
            used += ((size_t)status.st_size + GRANULE - 1) / GRANULE * GRANULE;
    }
    globfree(&found);
    return used < storage_total() ? storage_total() - used : 0;
}

/* New device memory is not zero. Soiling its first granule shows code that thinks it is. */
static bool soil(int fd, size_t size)
{
    unsigned char dirt[4096];
    memset(dirt, 0xD7, sizeof(dirt));
    for (size_t at = 0; at < size && at < GRANULE; at += sizeof(dirt))
        if (pwrite(fd, dirt, size - at < sizeof(dirt) ? size - at : sizeof(dirt), (off_t)at) < 0)
            return false;
    return true;
}

CUresult storage_new(int gpu, size_t size, int *fd)
{
    char name[NAME_SIZE];
    name_storage(name, "", gpu);
    /* Looking through /proc is slow, so it is done only where a test has set the size. */
    if (size > (getenv("WFS_FAKE_MEMORY") ? storage_free(gpu) : storage_total()))
        return CUDA_ERROR_OUT_OF_MEMORY;
    WFS_AUTOCLOSE int made = memfd_create(name, MFD_CLOEXEC);
    if (made < 0 || ftruncate(made, (off_t)size) < 0 || !soil(made, size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *fd = wfs_steal_fd(&made);
    return CUDA_SUCCESS;
}

/* Times one parallel read of a whole file for gpu.py, and prints the seconds.
 *
 *   direct   O_DIRECT into a buffer that each thread reuses: all that the disk can give
 *   pread    into a fresh buffer on huge pages, as long as the file
 *   ranges   wfs_file_read_ranges, which chooses its own chunk */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <weightfs/file.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "os/pages.h"

#define MAX_THREADS 256

typedef struct job {
    int fd;
    uint64_t size;
    uint64_t chunk;
    char *buffer;
    bool reuse; /* a chunk of the buffer for each thread */
    _Atomic uint64_t ranks;
    _Atomic uint64_t next;
    _Atomic uint64_t done;
} job;

static void *read_chunks(void *context)
{
    job *j = context;
    uint64_t rank = j->ranks++;
    for (uint64_t at; (at = atomic_fetch_add(&j->next, j->chunk)) < j->size;) {
        char *to = j->buffer + (j->reuse ? rank * j->chunk : at);
        ssize_t got = pread(j->fd, to, j->chunk, (off_t)at);
        j->done += got > 0 ? (uint64_t)got : 0;
    }
    return NULL;
}

/* Each of these returns the seconds, or a negative number. */
static double time_reads(job *j, unsigned count)
{
    uint64_t length = j->reuse ? count * j->chunk : j->size + j->chunk;
    if (!(j->buffer = wfs_pages_new(length)))
        return -1;
    if (j->reuse)
        memset(j->buffer, 1, length);
    pthread_t threads[MAX_THREADS];
    unsigned started = 0;
    double start = wfs_now();
    while (started < count && pthread_create(&threads[started], NULL, read_chunks, j) == 0)
        started++;
    for (unsigned i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    double seconds = wfs_now() - start;
    wfs_pages_free(j->buffer, length);
    return started == count && j->done == j->size ? seconds : -1;
}

static double time_ranges(const char *path, uint64_t size, unsigned threads)
{
    wfs_file_range whole = {0, 0, size};
    double start = wfs_now();
    wfs_file *file = wfs_file_read_ranges(path, &whole, 1, size, threads, NULL);
    double seconds = wfs_now() - start;
    if (!file)
        return -1;
    wfs_file_unref(file);
    return seconds;
}

int main(int argc, char **argv)
{
    unsigned threads = argc == 5 ? (unsigned)strtoul(argv[3], NULL, 10) : 0;
    job j = {.chunk = argc == 5 ? strtoull(argv[4], NULL, 10) : 0};
    if (!threads || threads > MAX_THREADS || !j.chunk)
        errx(2, "usage: direct|pread|ranges PATH THREADS CHUNK");
    struct stat status;
    j.reuse = strcmp(argv[1], "direct") == 0;
    j.fd = open(argv[2], O_RDONLY | (j.reuse ? O_DIRECT : 0));
    if (j.fd < 0 || fstat(j.fd, &status) < 0)
        err(1, "%s", argv[2]);
    j.size = (uint64_t)status.st_size;
    double seconds = strcmp(argv[1], "ranges") == 0 ? time_ranges(argv[2], j.size, threads)
                                                    : time_reads(&j, threads);
    if (seconds < 0)
        errx(1, "%s: it could not be read whole", argv[2]);
    printf("%.6f\n", seconds);
    return 0;
}

/* Times one pass over part of a file, for tests/bench/reads. Prints the seconds, open and close
 * included.
 *
 * usage: bench-reader FILE OFFSET LENGTH read|direct|random|mmap BLOCK READERS */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "os/pages.h"

#define MAX_READERS 64
/* A random pass reads this many blocks, or every block if there are fewer. */
#define RANDOM_BLOCKS 16384
/* A prime: its multiples visit each block once, in an order that defeats read-ahead. */
#define RANDOM_STEP 2654435761U

typedef struct share {
    const char *path;
    const char *way;
    uint64_t offset;
    uint64_t length;
    uint64_t block;
    char *buffer;
    pthread_t thread;
} share;

static void by_mapping(const share *s, int fd)
{
    char *bytes = mmap(NULL, s->offset + s->length, PROT_READ, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        err(1, "%s", s->path);
    for (uint64_t i = 0; i < s->length / s->block; i++)
        memcpy(s->buffer, bytes + s->offset + i * s->block, s->block);
    munmap(bytes, s->offset + s->length);
}

static void by_reading(const share *s, int fd)
{
    uint64_t blocks = s->length / s->block;
    bool random = strcmp(s->way, "random") == 0;
    for (uint64_t i = 0; i < (random ? wfs_min(blocks, RANDOM_BLOCKS) : blocks); i++) {
        uint64_t at = s->offset + (random ? i * RANDOM_STEP % blocks : i) * s->block;
        if (pread(fd, s->buffer, s->block, (off_t)at) != (ssize_t)s->block)
            err(1, "%s: cannot read at byte %ju", s->path, (uintmax_t)at);
    }
}

static void *pass(void *argument)
{
    const share *s = argument;
    int fd = open(s->path, O_RDONLY | O_CLOEXEC | (strcmp(s->way, "direct") == 0 ? O_DIRECT : 0));
    if (fd < 0)
        err(1, "%s", s->path);
    (strcmp(s->way, "mmap") == 0 ? by_mapping : by_reading)(s, fd);
    close(fd);
    return NULL;
}

int main(int argc, char **argv)
{
    uint64_t readers = argc == 7 ? strtoull(argv[6], NULL, 10) : 0;
    if (!readers || readers > MAX_READERS)
        errx(2, "usage: bench-reader FILE OFFSET LENGTH read|direct|random|mmap BLOCK READERS");
    uint64_t offset = strtoull(argv[2], NULL, 10);
    uint64_t length = strtoull(argv[3], NULL, 10) / readers;
    uint64_t block = strtoull(argv[5], NULL, 10);
    share shares[MAX_READERS];
    for (uint64_t i = 0; i < readers; i++) {
        shares[i] = (share){argv[1], argv[4], offset + i * length, length, block};
        shares[i].buffer = block ? wfs_pages_new(block) : NULL;
        if (!shares[i].buffer)
            errx(1, "cannot allocate a block of %ju bytes", (uintmax_t)block);
        memset(shares[i].buffer, 1, block);
    }
    double start = wfs_now();
    for (uint64_t i = 0; i < readers; i++)
        if (pthread_create(&shares[i].thread, NULL, pass, &shares[i]))
            errx(1, "cannot start a thread");
    for (uint64_t i = 0; i < readers; i++)
        pthread_join(shares[i].thread, NULL);
    printf("%.9f\n", wfs_now() - start);
    return 0;
}

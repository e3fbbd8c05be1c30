#include "scratch.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int scratch_enter(void **state)
{
    const char *parent = getenv("TMPDIR");
    char *path;
    if (asprintf(&path, "%s/weightfs-unit-XXXXXX", parent ? parent : "/tmp") < 0)
        return -1;
    *state = path;
    return mkdtemp(path) ? chdir(path) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    return remove(path);
}

int scratch_leave(void **state)
{
    int result = chdir("/") || nftw(*state, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    free(*state);
    return result;
}

void scratch_write(const char *path, const void *bytes, size_t length)
{
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, length, file), length);
    assert_int_equal(fclose(file), 0);
}

/* Knuth's 64-bit linear congruential generator, of which only the upper half is any good. */
static uint64_t next_half(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return *seed >> 32;
}

uint64_t random_below(uint64_t *seed, uint64_t bound)
{
    uint64_t high = next_half(seed);
    return (high << 32 | next_half(seed)) % bound;
}

unsigned char *random_bytes(uint64_t *seed, size_t length)
{
    unsigned char *bytes = malloc(length + 1);
    if (!bytes)
        abort();
    for (size_t i = 0; i < length; i++)
        bytes[i] = (unsigned char)(1 + next_half(seed) % 255);
    return bytes;
}

void check_error(const wfs_error *error, int code, const char *phrase, const char *file, int line)
{
    if (error->code != code || !strstr(error->message, phrase))
        fail_msg("%s:%d: expected errno %d and \"%s\", got %d: %s", file, line, code, phrase,
                 error->code, error->message);
}

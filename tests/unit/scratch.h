/* What every unit test needs: cmocka, files in a scratch directory, and seeded random numbers. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <weightfs/error.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* A group's setup and teardown: the tests run in a new directory, which is then removed. */
int scratch_enter(void **state);
int scratch_leave(void **state);

/* Creates PATH, or rewrites it in place. */
void scratch_write(const char *path, const void *bytes, size_t length);

/* Each advances *SEED. The caller frees the bytes, none of which is zero. */
uint64_t random_below(uint64_t *seed, uint64_t bound);
unsigned char *random_bytes(uint64_t *seed, size_t length);

/* Fails the test unless ERROR has CODE and its message contains PHRASE. */
#define assert_error(error, expected_code, phrase)                                                 \
    check_error((error), (expected_code), (phrase), __FILE__, __LINE__)
void check_error(const wfs_error *error, int code, const char *phrase, const char *file, int line);

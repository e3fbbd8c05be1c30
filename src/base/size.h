/* Arithmetic on sizes and offsets, and arrays that grow. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define WFS_KIB ((uint64_t)1 << 10)
#define WFS_MIB ((uint64_t)1 << 20)
#define WFS_GIB ((uint64_t)1 << 30)

#define WFS_COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline uint64_t wfs_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t wfs_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* A - B, or 0 if B is larger. */
static inline uint64_t wfs_sub_sat(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

static inline uint64_t wfs_divide_up(uint64_t value, uint64_t unit)
{
    return value / unit + (value % unit != 0);
}

/* Saturates at UINT64_MAX, which no allocation or bounds check accepts. */
static inline uint64_t wfs_round_up(uint64_t value, uint64_t unit)
{
    uint64_t rounded;
    return __builtin_mul_overflow(wfs_divide_up(value, unit), unit, &rounded) ? UINT64_MAX
                                                                              : rounded;
}

/* Whether LENGTH bytes at OFFSET lie within SIZE. Cannot overflow. */
static inline bool wfs_within(uint64_t offset, uint64_t length, uint64_t size)
{
    return offset <= size && length <= size - offset;
}

static inline int wfs_compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

/* An address in host memory, as a pointer. */
static inline void *wfs_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address;
}

/* Makes room for item COUNT in an array whose capacity is implied by its count: it doubles at each
 * power of two. */
static inline bool wfs_grow(void *array, size_t count, size_t item_size)
{
    if (count & (count - 1))
        return true;
    void *grown = reallocarray(*(void **)array, count ? count * 2 : 1, item_size);
    if (grown)
        *(void **)array = grown;
    return grown != NULL;
}

/* Appends the value to a malloc'd ARRAY of COUNT items; false when memory runs out. */
#define WFS_APPEND(array, count, ...)                                                              \
    (wfs_grow(&(array), (count), sizeof(__typeof__(*(array)))) &&                                  \
     ((array)[(count)] = (__VA_ARGS__), ++(count)))

/* The first index I below COUNT at which HOLDS, which then holds at all later ones; else COUNT. */
#define WFS_BISECT(i, count, holds)                                                                \
    ({                                                                                             \
        size_t low_ = 0;                                                                           \
        for (size_t high_ = (count), i; (i) = low_ + (high_ - low_) / 2, low_ < high_;)            \
            (holds) ? (high_ = (i)) : (low_ = (i) + 1);                                            \
        low_;                                                                                      \
    })

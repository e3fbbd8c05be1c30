/* A tensor's values as doubles, a window at a time, whatever its format and dtype. */
#pragma once

#include "format/manifest.h"

/* Numbers in a window: whole blocks of every dtype, and few enough to stay in the L2 cache. */
#define WFS_VALUES_WINDOW 32768

/* Zero is ready for wfs_values_open, which may be called again and again. */
typedef struct wfs_values {
    wfs_layout layout;
    wfs_dtype dtype; /* of the layout's bytes */
    uint64_t done;   /* bytes */
    void *bytes;
    /* The window. A complex element is two numbers. */
    size_t count;
    double *numbers;
    double *remainders; /* what a 64-bit integer loses as a double; else zeros */
} wfs_values;

/* Whether the tensor's bytes can be read as numbers. */
bool wfs_has_values(const wfs_manifest_tensor *stored);

/* How many numbers wfs_values_open gives. */
uint64_t wfs_values_count(const wfs_manifest_tensor *stored);

void wfs_values_clear(wfs_values *values);
/* A tensor without values is read as unsigned bytes. */
int wfs_values_open(wfs_values *values, const wfs_manifest *manifest,
                    const wfs_manifest_tensor *stored, wfs_error *error);
/* Reads the next window. After the last, `count` is 0. */
int wfs_values_next(wfs_values *values, wfs_error *error);
/* The same for at most COUNT numbers. */
int wfs_values_read(wfs_values *values, size_t count, wfs_error *error);
/* Makes number FIRST the next to be read. */
void wfs_values_seek(wfs_values *values, uint64_t first);
/* Appends number INDEX of the window, exactly. False if the numbers are not integers. */
bool wfs_values_integer(const wfs_values *values, size_t index, wfs_text *out);

/* A summary of numbers, and its arithmetic. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define WFS_BINS 16

/* All but the counts of NaN and infinities are of the finite numbers. A complex element is two. */
typedef struct wfs_summary {
    uint64_t finite;
    uint64_t zeros;
    uint64_t nans;
    uint64_t infinities;
    double least;
    double greatest;
    long double mean;
    long double squares;     /* the sum of those of each one's distance from the mean */
    uint64_t bins[WFS_BINS]; /* of equal width, from the least to the greatest */
} wfs_summary;

void wfs_summary_merge(wfs_summary *into, const wfs_summary *other);
/* Overwrites NUMBERS. */
void wfs_summary_add(wfs_summary *summary, double *numbers, size_t count);
/* Counts NUMBERS in BINS, which divide the range of WHOLE. */
void wfs_summary_bin(const wfs_summary *whole, const double *numbers, size_t count,
                     uint64_t bins[WFS_BINS]);
/* All of a summary, from how often each of COUNT VALUES occurs. */
wfs_summary wfs_summary_of_counts(const float *values, const uint64_t *occurrences, size_t count);

#include "ctl/numeric/moments.h"

#include <math.h>
#include <stdbool.h>

/* Sums that do not wait for one another. */
#define LANES 4
/* Numbers whose bins are found together, in a loop that the compiler vectorises. */
#define RUN 512
/* Past these, a square leaves the range of a double. */
#define HUGE_NUMBER 0x1p400
#define RESCALE 0x1p-600

typedef double pair __attribute__((vector_size(16), aligned(8), may_alias));
typedef int64_t pair_mask __attribute__((vector_size(16)));

void wfs_summary_merge(wfs_summary *into, const wfs_summary *other)
{
    into->nans += other->nans;
    into->infinities += other->infinities;
    if (!other->finite)
        return;
    long double share = (long double)other->finite / (long double)(into->finite + other->finite);
    long double apart = other->mean - into->mean;
    into->least = into->finite ? fmin(into->least, other->least) : other->least;
    into->greatest = into->finite ? fmax(into->greatest, other->greatest) : other->greatest;
    into->squares += other->squares + apart * apart * share * (long double)into->finite;
    into->mean += apart * share;
    into->finite += other->finite;
    into->zeros += other->zeros;
}

/* Sets the extremes and the zeros, and returns the sum, which shows any NaN or infinity. */
static double scan(wfs_summary *s, const double *numbers, size_t count)
{
    double least[LANES];
    double greatest[LANES];
    pair sums[LANES / 2] = {0};
    pair_mask zeros = {0};
    size_t at = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        least[lane] = greatest[lane] = numbers[0];
    for (; at + LANES <= count; at += LANES) {
#pragma GCC unroll 4
        for (size_t lane = 0; lane < LANES; lane++) {
            double x = numbers[at + lane];
            least[lane] = x < least[lane] ? x : least[lane];
            greatest[lane] = x > greatest[lane] ? x : greatest[lane];
        }
        const pair *pairs = (const pair *)(numbers + at);
        sums[0] += pairs[0];
        sums[1] += pairs[1];
        zeros -= (pairs[0] == 0) + (pairs[1] == 0);
    }
    double sum = sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1];
    s->zeros = (uint64_t)(zeros[0] + zeros[1]);
    s->least = fmin(fmin(least[0], least[1]), fmin(least[2], least[3]));
    s->greatest = fmax(fmax(greatest[0], greatest[1]), fmax(greatest[2], greatest[3]));
    for (; at < count; at++) {
        s->least = fmin(s->least, numbers[at]);
        s->greatest = fmax(s->greatest, numbers[at]);
        s->zeros += numbers[at] == 0;
        sum += numbers[at];
    }
    return sum;
}

static double sum_squares(const double *numbers, size_t count, double mean)
{
    pair sums[LANES / 2] = {0};
    size_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        const pair *pairs = (const pair *)(numbers + at);
        sums[0] += (pairs[0] - mean) * (pairs[0] - mean);
        sums[1] += (pairs[1] - mean) * (pairs[1] - mean);
    }
    double sum = sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1];
    for (; at < count; at++)
        sum += (numbers[at] - mean) * (numbers[at] - mean);
    return sum;
}

static size_t keep_finite(wfs_summary *s, double *numbers, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (isfinite(numbers[i]))
            numbers[kept++] = numbers[i];
        else
            ++*(isnan(numbers[i]) ? &s->nans : &s->infinities);
    }
    return kept;
}

void wfs_summary_add(wfs_summary *summary, double *numbers, size_t count)
{
    wfs_summary s = {0};
    double sum = count ? scan(&s, numbers, count) : 0;
    if (!isfinite(sum) && (count = keep_finite(&s, numbers, count)))
        sum = scan(&s, numbers, count);
    double largest = fmax(-s.least, s.greatest);
    double scale = 1;
    if (largest > HUGE_NUMBER)
        scale = RESCALE;
    else if (largest && largest < 1 / HUGE_NUMBER)
        scale = 1 / RESCALE;
    if (count && scale != 1) {
        for (size_t i = 0; i < count; i++)
            numbers[i] *= scale;
        sum = scan(&(wfs_summary){0}, numbers, count);
    }
    if ((s.finite = count)) {
        double mean = s.least == s.greatest ? numbers[0] : sum / (double)count;
        s.mean = (long double)mean / scale;
        s.squares = (long double)sum_squares(numbers, count, mean) / scale / scale;
    }
    wfs_summary_merge(summary, &s);
}

/* Halved, so that the width cannot overflow. Equal numbers all fall in the middle, as in NumPy. */
static void halve_range(const wfs_summary *s, double *half_least, double *half_width)
{
    double width = s->greatest / 2 - s->least / 2;
    *half_width = width;
    *half_least = s->least / 2;
    if (width)
        return;
    /* Then the number itself is the width, or 1 if it is zero, which is exact either way. */
    *half_width = s->least ? s->least / 2 : 1;
    *half_least -= *half_width / 2;
}

static inline uint32_t bin_of(double number, double half_least, double half_width)
{
    double place = (number / 2 - half_least) / half_width * WFS_BINS;
    place = place > 0 ? place : 0;
    return (uint32_t)(int32_t)(place < WFS_BINS - 1 ? place : WFS_BINS - 1);
}

void wfs_summary_bin(const wfs_summary *whole, const double *numbers, size_t count,
                     uint64_t bins[WFS_BINS])
{
    uint32_t counts[LANES][WFS_BINS] = {0};
    double half_least;
    double half_width;
    halve_range(whole, &half_least, &half_width);
    bool all_finite = !whole->nans && !whole->infinities;
    for (size_t at = 0; at < count; at += RUN) {
        uint32_t found[RUN];
        size_t n = count - at < RUN ? count - at : RUN;
        for (size_t i = 0; i < n; i++)
            found[i] = bin_of(numbers[at + i], half_least, half_width);
        size_t done = all_finite ? n - n % LANES : 0;
        for (size_t i = 0; i < done; i += LANES)
            for (size_t lane = 0; lane < LANES; lane++)
                counts[lane][found[i + lane]]++;
        for (size_t i = done; i < n; i++)
            counts[i % LANES][found[i]] += all_finite || isfinite(numbers[at + i]);
    }
    for (size_t i = 0; i < LANES * WFS_BINS; i++)
        bins[i % WFS_BINS] += counts[i / WFS_BINS][i % WFS_BINS];
}

wfs_summary wfs_summary_of_counts(const float *values, const uint64_t *occurrences, size_t count)
{
    wfs_summary s = {0};
    for (size_t i = 0; i < count; i++) {
        uint64_t n = occurrences[i];
        double x = values[i];
        if (n)
            wfs_summary_merge(&s, &(wfs_summary){isfinite(x) ? n : 0, x == 0 ? n : 0,
                                                 isnan(x) ? n : 0, isinf(x) ? n : 0, x, x, x});
    }
    double half_least;
    double half_width;
    halve_range(&s, &half_least, &half_width);
    for (size_t i = 0; i < count; i++)
        if (occurrences[i] && isfinite(values[i]))
            s.bins[bin_of(values[i], half_least, half_width)] += occurrences[i];
    return s;
}

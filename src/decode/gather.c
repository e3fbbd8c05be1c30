/* The output is gathered in bands, which are cached. A band is cut into boxes of indices, and a box
 * is halved until the bytes that it spans are worth one read. */
#include "decode/gather.h"

#include <string.h>

#include "decode/extent.h"
#include "os/memory_cache.h"

/* Wide enough that a band of a transposed matrix takes hundreds of bytes from each stored row. */
#define BAND (16 * WFS_MIB)
/* Every band of a deflated tensor that overflows the cache inflates it anew, so there are few. */
#define DEFLATED_BAND (WFS_CACHE_BUDGET / 2)

/* A box is read whole if it spans at most MAX_READ, and either no more than a system call is
 * worth or no more than SPARSEST times the bytes that are wanted. */
#define MAX_READ (512 * WFS_KIB)
#define FREE_READ (8 * WFS_KIB)
#define SPARSEST 8

/* In a tensor that overflows the cache, reads are gathered singly until they add up to this part of
 * their band. Scattered reads then cannot each cost a whole band. */
#define BAND_EARNED_AT 256

#define STATS_PART UINT64_MAX

typedef struct gathering {
    const wfs_stored *stored;
    uint64_t unit;
    wfs_source *source;
    uint64_t pitches[WFS_MAX_STRIDED_RANK]; /* elements from one index to the next in the output */
    uint64_t first;                         /* the elements wanted */
    uint64_t count;
    char *scratch;
} gathering;

typedef struct box {
    uint64_t from; /* the first element, counted from the tensor's */
    char *to;
    uint64_t counts[WFS_MAX_STRIDED_RANK];
} box;

static inline __attribute__((always_inline)) void
copy_units(char *to, size_t pitch, const char *from, size_t step, size_t count, size_t unit)
{
    for (size_t i = 0; i < count; i++)
        memcpy(to + i * pitch * unit, from + i * step * unit, unit);
}

static void copy_line(char *to, size_t pitch, const char *from, size_t step, size_t count,
                      size_t unit)
{
    if (pitch == 1 && step == 1)
        memcpy(to, from, count * unit);
    else if (unit == 1)
        copy_units(to, pitch, from, step, count, 1);
    else if (unit == 2)
        copy_units(to, pitch, from, step, count, 2);
    else if (unit == 4)
        copy_units(to, pitch, from, step, count, 4);
    else if (unit == 8)
        copy_units(to, pitch, from, step, count, 8);
    else
        copy_units(to, pitch, from, step, count, unit);
}

static void copy_box(const gathering *g, const box *b, size_t axis, char *to, const char *from)
{
    const wfs_strides *strides = &g->stored->strides;
    size_t unit = g->unit;
    size_t next = axis + 1;
    while (next < strides->rank && b->counts[next] == 1)
        next++;
    if (next == strides->rank) {
        copy_line(to, g->pitches[axis], from, strides->steps[axis], b->counts[axis], unit);
        return;
    }
    for (uint64_t i = 0; i < b->counts[axis]; i++)
        copy_box(g, b, next, to + i * g->pitches[axis] * unit,
                 from + i * strides->steps[axis] * unit);
}

static int gather_box(const gathering *g, box b, wfs_error *error)
{
    const wfs_stored *stored = g->stored;
    const uint64_t *steps = stored->strides.steps;
    uint64_t span = g->unit;
    uint64_t wanted = g->unit;
    uint64_t longest = 0;
    size_t widest = 0;
    for (size_t i = 0; i < stored->strides.rank; i++) {
        span += (b.counts[i] - 1) * steps[i] * g->unit;
        wanted *= b.counts[i];
        if (b.counts[i] > 1 && steps[i] > longest) {
            longest = steps[i];
            widest = i;
        }
    }
    if (!longest || span <= wfs_min(wfs_max(FREE_READ, wanted * SPARSEST), MAX_READ)) {
        WFS_TRY(wfs_extent_read(&stored->extent, g->source, stored->start + b.from * g->unit,
                                g->scratch, span, error));
        copy_box(g, &b, 0, b.to, g->scratch);
        return 0;
    }
    box rest = b;
    b.counts[widest] /= 2;
    rest.counts[widest] -= b.counts[widest];
    rest.from += b.counts[widest] * steps[widest];
    rest.to += b.counts[widest] * g->pitches[widest] * g->unit;
    WFS_TRY(gather_box(g, b, error));
    return gather_box(g, rest, error);
}

/* The largest box that starts at element AT and has at most LEFT elements; returns how many. */
static uint64_t largest_box(const gathering *g, uint64_t at, uint64_t left, box *b)
{
    const wfs_strides *strides = &g->stored->strides;
    uint64_t taken = 0;
    for (size_t i = 0; i < strides->rank; i++) {
        uint64_t index = at / g->pitches[i] % strides->counts[i];
        b->from += index * strides->steps[i];
        b->counts[i] = taken ? strides->counts[i] : 1;
        if (!taken && at % g->pitches[i] == 0 && left >= g->pitches[i]) {
            b->counts[i] = wfs_min(strides->counts[i] - index, left / g->pitches[i]);
            taken = b->counts[i] * g->pitches[i];
        }
    }
    return taken;
}

static int gather_elements(void *context, void *to, wfs_error *error)
{
    gathering *g = context;
    WFS_AUTOFREE char *scratch = malloc(wfs_max(MAX_READ, g->unit));
    if (!scratch)
        return wfs_fail_memory(error);
    g->scratch = scratch;
    for (uint64_t done = 0; done < g->count;) {
        box b = {.to = (char *)to + done * g->unit};
        done += largest_box(g, g->first + done, g->count - done, &b);
        WFS_TRY(gather_box(g, b, error));
    }
    return 0;
}

static int gather_uncached(gathering g, uint64_t offset, void *to, size_t length, wfs_error *error)
{
    uint64_t unit = g.unit;
    g.first = offset / unit;
    g.count = wfs_divide_up(offset + length, unit) - g.first;
    WFS_AUTOFREE char *whole = malloc(g.count * unit);
    if (!whole)
        return wfs_fail_memory(error);
    WFS_TRY(gather_elements(&g, whole, error));
    memcpy(to, whole + offset % unit, length);
    return 0;
}

/* Counts LENGTH bytes against a band that is not cached, and says whether it should now be. */
static int earn_band(const wfs_recipe *band, uint64_t band_count, size_t length, bool *earned,
                     wfs_error *error)
{
    wfs_recipe recipe = {band->source, band->key, band->key_length, STATS_PART,
                         band_count * sizeof(atomic_size_t)};
    WFS_AUTOPTR(wfs_cache_entry) entry = NULL;
    WFS_TRY(wfs_cache_get(&recipe, &entry, error));
    atomic_size_t *stats = (atomic_size_t *)wfs_cache_bytes(entry) + band->part;
    *earned = atomic_fetch_add(stats, length) + length >= band->size / BAND_EARNED_AT;
    if (*earned)
        *stats = 0;
    return 0;
}

/* What the ordered bytes depend on, so that tensors/ and npy/ share their bands. */
typedef struct band_key {
    wfs_stored stored;
    uint64_t unit;
} band_key;

int wfs_gather_read(const wfs_stored *stored, uint64_t unit, wfs_source *source, uint64_t offset,
                    void *to, size_t length, wfs_error *error)
{
    gathering g = {stored, unit, source};
    uint64_t total = 1;
    for (size_t i = stored->strides.rank; i-- > 0;) {
        g.pitches[i] = total;
        total *= stored->strides.counts[i];
    }
    if (!wfs_within(offset, length, total * unit))
        return wfs_fail(error, EINVAL, "%s: %zu bytes at %ju pass the end of a strided tensor",
                        wfs_source_path(source), length, (uintmax_t)offset);
    /* Coded bytes cost as deflated ones do. */
    bool deflated = !wfs_extent_is_plain(&stored->extent);
    bool overflows = total * unit > WFS_CACHE_BUDGET / (deflated ? 4 : 1);
    uint64_t band = wfs_divide_up(deflated && overflows ? DEFLATED_BAND : BAND, unit);
    band_key key = {*stored, unit};

    for (size_t done = 0, n; done < length; done += n) {
        uint64_t number = (offset + done) / unit / band;
        g.first = number * band;
        g.count = wfs_min(band, total - g.first);
        uint64_t skip = offset + done - g.first * unit;
        n = wfs_min(length - done, g.count * unit - skip);
        wfs_recipe recipe = {source,       &key,           sizeof(key),
                             number,       g.count * unit, .fill = gather_elements,
                             .context = &g};
        bool cached = true;
        if (overflows && !deflated && !wfs_cache_has(&recipe))
            WFS_TRY(earn_band(&recipe, wfs_divide_up(total, band), n, &cached, error));
        if (!cached) {
            WFS_TRY(gather_uncached(g, offset + done, (char *)to + done, n, error));
            continue;
        }
        WFS_AUTOPTR(wfs_cache_entry) entry = NULL;
        WFS_TRY(wfs_cache_get(&recipe, &entry, error));
        memcpy((char *)to + done, (char *)wfs_cache_bytes(entry) + skip, n);
    }
    return 0;
}

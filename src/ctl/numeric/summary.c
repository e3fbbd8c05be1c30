/* Tensors go in batches, and a batch is cut into pieces for the threads. The pieces are the same on
 * any machine, and are merged in order, so the figures are too. */
#include "ctl/numeric/summary.h"

#include <math.h>
#include <string.h>

#include "ctl/ahead.h"
#include "ctl/jobs.h"
#include "ctl/numeric/moments.h"
#include "ctl/numeric/values.h"
#include "decode/widen.h"

/* Numbers in a piece. */
#define PIECE (128 * (uint64_t)WFS_VALUES_WINDOW)
/* Small enough that the second reading finds it in the page cache. */
#define BATCH_BYTES (512 * WFS_MIB)
#define BATCH_TENSORS 4096
/* A float of one or two bytes has few values. Counting each gives every figure in one reading, and
 * pays from this many bytes on. A batch's tables then take at most a quarter of its bytes. */
#define MIN_COUNTED (2 * WFS_MIB)
#define CODES 65536

typedef struct input {
    const wfs_manifest_tensor *stored;
    wfs_summary summary;
    uint64_t *occurrences; /* of each code, or NULL */
    size_t pieces_left;
} input;

typedef struct piece {
    input *input;
    uint64_t first;
    wfs_summary summary;
} piece;

typedef struct batch {
    const wfs_summary_request *request;
    input inputs[BATCH_TENSORS];
    size_t input_count;
    piece *pieces;
    size_t piece_count;
    bool is_binning;
    wfs_jobs jobs;
    pthread_mutex_t lock; /* guards the subjects' counts */
} batch;

static void empty(batch *b)
{
    while (b->input_count)
        free(b->inputs[--b->input_count].occurrences);
    free(WFS_STEAL(b->pieces));
    b->piece_count = 0;
    wfs_jobs_clear(&b->jobs);
}

static void batch_free(batch *b)
{
    empty(b);
    free(b);
}
WFS_DEFINE_AUTOPTR(batch, batch_free)

static int finish_counted(input *s, wfs_error *error)
{
    size_t unit = wfs_dtype_describe(s->stored->dtype)->block_bytes;
    size_t count = (size_t)1 << (8 * unit);
    WFS_AUTOFREE uint8_t *codes = malloc(count * unit);
    WFS_AUTOFREE float *values = malloc(count * sizeof(float));
    if (!codes || !values)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < count; i++)
        memcpy(codes + i * unit, &i, unit);
    wfs_widener_for(s->stored->dtype)(codes, values, count);
    s->summary = wfs_summary_of_counts(values, s->occurrences, count);
    return 0;
}

/* Returns whether it was the subject's last piece. */
static bool add_counts(batch *b, input *s, const uint32_t *counts)
{
    WFS_LOCK(&b->lock);
    for (size_t i = 0; i < CODES; i++)
        s->occurrences[i] += counts[i];
    return --s->pieces_left == 0;
}

static int count_codes(batch *b, const piece *p, wfs_error *error)
{
    const wfs_manifest_tensor *stored = p->input->stored;
    size_t unit = wfs_dtype_describe(stored->dtype)->block_bytes;
    uint64_t length = wfs_min(PIECE * unit, stored->info.size - p->first * unit);
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_AUTOFREE uint32_t *counts = calloc(CODES, sizeof(*counts));
    WFS_AUTOFREE uint16_t *window = malloc(WFS_VALUES_WINDOW * sizeof(*window));
    if (!counts || !window)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_manifest_place(b->request->manifest, stored, p->first * unit, length, &layout, 0,
                               error));
    WFS_TRY(wfs_layout_hold(&layout, error));
    for (uint64_t at = 0, n; at < length; at += n) {
        n = wfs_min(length - at, WFS_VALUES_WINDOW * sizeof(*window));
        WFS_TRY(wfs_read_ranges(&layout, at, window, n, NULL, error));
        for (size_t i = 0; unit == 2 && i < n / 2; i++)
            counts[window[i]]++;
        for (size_t i = 0; unit == 1 && i < n; i++)
            counts[((const uint8_t *)window)[i]]++;
    }
    return add_counts(b, p->input, counts) ? finish_counted(p->input, error) : 0;
}

static bool is_read_again(const input *s)
{
    return !s->occurrences && wfs_has_values(s->stored);
}

static int read_piece(void *context, uint64_t number, void *scratch, uint64_t *share,
                      wfs_error *error)
{
    batch *b = context;
    wfs_values *values = scratch;
    piece *p = &b->pieces[number];
    const input *s = p->input;
    *share = b->is_binning
                 ? 0
                 : s->stored->info.size / wfs_divide_up(wfs_values_count(s->stored), PIECE);
    if (b->is_binning && !is_read_again(s))
        return 0;
    if (s->occurrences)
        return count_codes(b, p, error);
    WFS_TRY(wfs_values_open(values, b->request->manifest, s->stored, error));
    wfs_values_seek(values, p->first);
    for (uint64_t done = 0; done < PIECE; done += WFS_VALUES_WINDOW) {
        WFS_TRY(wfs_values_next(values, error));
        if (b->is_binning)
            wfs_summary_bin(&s->summary, values->numbers, values->count, p->summary.bins);
        else
            wfs_summary_add(&p->summary, values->numbers, values->count);
        if (values->count < WFS_VALUES_WINDOW)
            break;
    }
    return 0;
}

static void clear_values(void *values)
{
    wfs_values_clear(values);
}

static int read_pieces(batch *b, bool is_binning, wfs_error *error)
{
    b->is_binning = is_binning;
    WFS_AUTO(wfs_layout) ahead = {0};
    for (const input *s = b->inputs; s < b->inputs + b->input_count; s++)
        if (!is_binning || is_read_again(s))
            WFS_TRY(wfs_ahead_add(&ahead, b->request->manifest, s->stored, 0, s->stored->info.size,
                                  error));
    WFS_TRY(wfs_ahead_start(&ahead, error));
    return wfs_jobs_run(&b->jobs, b->piece_count, error);
}

static int finish(batch *b, wfs_error *error)
{
    WFS_TRY(read_pieces(b, false, error));
    for (size_t i = 0; i < b->piece_count; i++)
        wfs_summary_merge(&b->pieces[i].input->summary, &b->pieces[i].summary);
    if (b->request->with_bins)
        WFS_TRY(read_pieces(b, true, error));
    for (size_t i = 0; i < b->piece_count * WFS_BINS; i++)
        b->pieces[i / WFS_BINS].input->summary.bins[i % WFS_BINS] +=
            b->pieces[i / WFS_BINS].summary.bins[i % WFS_BINS];
    wfs_jobs_clear(&b->jobs);
    for (const input *s = b->inputs; s < b->inputs + b->input_count; s++)
        WFS_TRY(b->request->take(b->request->context, s->stored,
                                 wfs_has_values(s->stored) ? &s->summary : NULL, error));
    empty(b);
    return 0;
}

static bool add(batch *b, const wfs_manifest_tensor *stored)
{
    const wfs_dtype_info *type = wfs_dtype_describe(stored->dtype);
    input *s = &b->inputs[b->input_count++];
    *s = (input){stored};
    if (wfs_dtype_widens(stored->dtype) && type->block_elements == 1 &&
        stored->info.size >= MIN_COUNTED && !(s->occurrences = calloc(CODES, sizeof(uint64_t))))
        return false;
    for (uint64_t first = 0; first < wfs_values_count(stored); first += PIECE, s->pieces_left++)
        if (!WFS_APPEND(b->pieces, b->piece_count, (piece){s, first}))
            return false;
    return true;
}

static bool is_wanted(const wfs_summary_request *request, size_t index)
{
    return !request->is_wanted ||
           request->is_wanted(request->context, &request->manifest->tensors[index].info);
}

int wfs_summarise(const wfs_summary_request *request, wfs_error *error)
{
    const wfs_manifest *manifest = request->manifest;
    WFS_AUTOPTR(batch) b = calloc(1, sizeof(*b));
    if (!b)
        return wfs_fail_memory(error);
    b->request = request;
    b->jobs = (wfs_jobs){read_piece, b, sizeof(wfs_values), clear_values};
    pthread_mutex_init(&b->lock, NULL);
    for (size_t i = 0; i < manifest->tensor_count; i++)
        b->jobs.total += is_wanted(request, i) ? manifest->tensors[i].info.size : 0;
    uint64_t bytes = 0;
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        if (!is_wanted(request, i))
            continue;
        if (!add(b, &manifest->tensors[i]))
            return wfs_fail_memory(error);
        bytes += manifest->tensors[i].info.size;
        if (bytes >= BATCH_BYTES || b->input_count == BATCH_TENSORS) {
            WFS_TRY(finish(b, error));
            bytes = 0;
        }
    }
    return finish(b, error);
}

#include "backend/cuda/upload/mapped.h"

#include <assert.h>

#include "backend/cuda/upload/copy_kernel.h"
#include "backend/cuda/upload/ring.h"
#include "base/clock.h"
#include "os/pages.h"

/* A call for each of many smaller pieces is slower than staging them together. */
#define MIN_PIECE (256 * WFS_KIB)
/* So is registering less than this for a single copy. */
#define MIN_SHARED_WINDOW (2 * WFS_MIB)
/* What a window takes in its stride: zeros in the layout, and bytes of the file that are unused. */
#define MAX_GAP (64 * WFS_KIB)
/* How far the cursor may run ahead of a span that waits, which a stopped copy would do again. */
#define MAX_LEAD (256 * WFS_MIB)

/* With `pin`, a file is cut into this many windows, within these sizes. */
#define KEPT_WINDOWS 32
#define MAX_KEPT_WINDOW (128 * WFS_MIB)

/* For a series: its windows, and the length from which a piece does better as a copy by itself. */
#define SERIES_WINDOW (32 * WFS_MIB)
#define MAX_SERIES_PIECE WFS_GIB

extern const unsigned char wfs_copy_kernel_image[];
static const wfs_kernel copy_kernel = {WFS_COPY_KERNEL, wfs_copy_kernel_image, WFS_KERNEL_NAME};

/* Why the copy kernel cannot be had, if it cannot. */
static wfs_reason load_kernel(wfs_mapped *self)
{
    wfs_side *side = self->state->gpu->side;
    if (!wfs_side_await(side))
        return WFS_NO_SIDE;
    self->kernel = wfs_side_kernel(side, &copy_kernel, self->state->transfer->targets->address);
    return self->kernel ? WFS_NO_REASON : WFS_REFUSED;
}

void wfs_mapped_begin(wfs_mapped *self)
{
    const wfs_gpu *gpu = self->state->gpu;
    const wfs_settings *settings = &gpu->settings;
    bool is_auto = settings->copy == WFS_PATH_AUTO;
    if (settings->copy == WFS_PATH_STAGED || (is_auto && settings->io == WFS_IO_DIRECT))
        self->unmappable = WFS_BY_OPTION;
    /* Windows that are tried and then staged would have it read in another order than it comes. */
    else if (is_auto && wfs_transfer_has_high_latency(self->state->transfer))
        self->unmappable = WFS_NOT_CACHED;
    else if (!gpu->host_tables && !gpu->may_register_files)
        self->unmappable = WFS_OLD_MODULE;
    else if (!self->wants_side)
        self->unmappable = WFS_TOO_FEW_BYTES;
    else if (gpu->host_tables || settings->tuning.kernel)
        self->unmappable = load_kernel(self);
    const wfs_transfer *transfer = self->state->transfer;
    self->has_no_reader =
        transfer->series && transfer->layout.length < MAX_SERIES_PIECE && !gpu->host_tables;
    self->is_on_grid = (settings->pin || self->has_no_reader) && !gpu->host_tables;
    self->shares = is_auto && !self->is_on_grid && !gpu->host_tables;
    self->stages_meanwhile = self->shares && self->state->processors > 1 && !settings->tuning.side;
    /* What is read now should be in the page cache for the next copy, or the program's next run. */
    bool caches = (settings->pin || transfer->series) && self->unmappable != WFS_BY_OPTION;
    self->state->io = caches && settings->io == WFS_IO_AUTO ? WFS_IO_BUFFERED : settings->io;
    wfs_link_mark(&self->state->link);
}

static size_t staging_processors(const wfs_mapped *self)
{
    uint64_t threads = self->state->gpu->settings.threads;
    return wfs_min(threads ? threads : WFS_MAX_READERS, self->state->processors);
}

wfs_reason wfs_mapped_obstacle(const wfs_mapped *self)
{
    if (self->unmappable)
        return self->unmappable;
    if (self->stages_meanwhile && wfs_side_is_coming(self->state->gpu->side))
        return WFS_SIDE_COMING;
    if (self->shares &&
        wfs_balancer_is_paused(&self->state->link.balancer, wfs_now(), staging_processors(self)))
        return WFS_MAPPING_SLOW;
    return WFS_NO_REASON;
}

/* Windows in flight cannot give way to the next. */
static uint64_t within_limit(const wfs_gpu *gpu, uint64_t size)
{
    return wfs_min(size,
                   wfs_max(gpu->settings.host_limit / 8 & ~(WFS_HUGE_PAGE - 1), WFS_HUGE_PAGE));
}

static uint64_t grid_size(const wfs_gpu *gpu, const wfs_source *source)
{
    if (gpu->settings.tuning.mapped_chunk)
        return gpu->settings.tuning.mapped_chunk;
    if (!gpu->settings.pin)
        return within_limit(gpu, SERIES_WINDOW);
    uint64_t share = wfs_min(wfs_source_size(source) / KEPT_WINDOWS, MAX_KEPT_WINDOW);
    return wfs_max(share - share % WFS_MAPPED_CHUNK, WFS_MAPPED_CHUNK);
}

static uint64_t next_size(const wfs_mapped *self, size_t readers)
{
    const wfs_gpu *gpu = self->state->gpu;
    if (gpu->settings.tuning.mapped_chunk)
        return gpu->settings.tuning.mapped_chunk;
    if (gpu->host_tables)
        return WFS_MAPPED_CHUNK;
    uint64_t size =
        wfs_balancer_window(&self->state->link.balancer, self->window_size,
                            self->state->transfer->layout.length - self->state->cursor.at,
                            self->shares ? readers : 0, wfs_ring_size(gpu, WFS_RING_CACHE));
    if (self->has_consumer)
        size = wfs_min(size, WFS_CONSUMED_WINDOW);
    return within_limit(gpu, size);
}

/* Takes ranges into WINDOW, which is empty at the start of range INDEX or inside it, up to LIMIT in
 * the file. Returns how many. */
static size_t extend(const wfs_layout *layout, size_t index, uint64_t limit, wfs_window *window)
{
    wfs_span *span = &window->span;
    size_t count = 0;
    for (size_t i = index; i < layout->range_count; i++, count++) {
        const wfs_range *range = &layout->ranges[i];
        uint64_t start = wfs_max(span->end, range->offset);
        uint64_t from = range->from + (start - range->offset);
        if (range->decoder != WFS_PLAIN || layout->sources[range->source] != window->pages.source ||
            from < window->pages.end || from - window->pages.end > MAX_GAP || from >= limit ||
            start - span->end > MAX_GAP)
            break;
        window->pages.end = wfs_min(range->from + range->length, limit);
        span->end = start + (window->pages.end - from);
        if (window->pages.end == limit)
            return count + 1;
    }
    return count;
}

/* The zeros that follow AT, if it is the end of a range. */
static uint64_t gap_at(const wfs_layout *layout, uint64_t at)
{
    size_t index = wfs_layout_seek(layout, at);
    return wfs_sub_sat(index < layout->range_count ? layout->ranges[index].offset : layout->length,
                       at);
}

/* Where in its file a window of SIZE bytes that starts at FROM, in RANGE, has to end. */
static uint64_t limit_of(const wfs_mapped *self, const wfs_range *range, uint64_t from,
                         uint64_t size)
{
    if (self->is_on_grid)
        return from - from % size + size;
    if (size < WFS_HUGE_PAGE)
        return from + size;
    /* At a huge page's edge, so that one entry maps each; and leaving no sliver of the range. */
    uint64_t limit = (from + size) & ~(WFS_HUGE_PAGE - 1);
    uint64_t end = range->from + range->length;
    return limit < end && end - limit < MIN_SHARED_WINDOW ? end : limit;
}

/* The next window from the cursor. Its span has a reason if it is not worth mapping. */
static void measure(const wfs_mapped *self, uint64_t size, wfs_window *window)
{
    const wfs_cursor *cursor = &self->state->cursor;
    const wfs_transfer *transfer = self->state->transfer;
    const wfs_layout *layout = &transfer->layout;
    uint64_t at = cursor->at;
    wfs_span *span = &window->span;
    *span = (wfs_span){at, at + gap_at(layout, at), WFS_PIECES_SMALL};
    if (span->end > at)
        return;
    size_t index = wfs_layout_seek(layout, at);
    const wfs_range *range = &layout->ranges[index];
    if (range->decoder != WFS_PLAIN) {
        span->end = range->offset + range->length;
        return;
    }
    window->pages.series = transfer->series;
    window->pages.source = layout->sources[range->source];
    window->pages.start = window->pages.end = range->from + (at - range->offset);
    if (self->is_on_grid)
        size = grid_size(self->state->gpu, window->pages.source);
    uint64_t limit = limit_of(self, range, window->pages.start, size);
    uint64_t room = wfs_min(cursor->limit - at, limit - window->pages.start);
    size_t pieces = extend(layout, index, window->pages.start + room, window);
    size_t target = wfs_transfer_seek(transfer, at);
    pieces += wfs_transfer_seek(transfer, span->end - 1) - target;

    /* What the grid cuts off a large piece costs no registration of its own. */
    bool is_large = wfs_min(range->length, transfer->targets[target].length) >= MIN_PIECE;
    uint64_t least = wfs_max(pieces * MIN_PIECE, self->shares ? MIN_SHARED_WINDOW : 0);
    if (span->end - at >= least ||
        (pieces == 1 && (is_large || self->has_no_reader) && !self->shares))
        span->reason = WFS_NO_REASON;
    uint64_t gap = gap_at(layout, span->end);
    span->end += gap <= MAX_GAP ? gap : 0;
    if (self->is_on_grid) {
        window->pages.start = limit - size;
        window->pages.end = wfs_min(limit, wfs_source_size(window->pages.source));
    }
}

static bool may_deal(const wfs_mapped *self)
{
    const wfs_cursor *cursor = &self->state->cursor;
    uint64_t pending = wfs_jobs_pending(&self->jobs);
    return wfs_cursor_may_deal(cursor, WFS_CONSUMED_WINDOW) && pending < WFS_WINDOWS_AHEAD &&
           cursor->skipped_count + pending < WFS_MAX_SKIPPED &&
           (!cursor->skipped_count || cursor->at - cursor->skipped[0].start < MAX_LEAD);
}

void wfs_mapped_deal(wfs_mapped *self, size_t readers)
{
    wfs_upload_jobs *jobs = &self->jobs;
    for (bool is_on = !wfs_mapped_obstacle(self); is_on && may_deal(self);) {
        wfs_window *window = &self->windows[jobs->dealt % WFS_WINDOWS_AHEAD];
        uint64_t size = next_size(self, readers);
        measure(self, size, window);
        self->state->cursor.at = window->span.end;
        if (window->span.reason) {
            wfs_cursor_skip(&self->state->cursor, window->span);
            continue;
        }
        self->window_size = self->is_on_grid ? window->pages.end - window->pages.start : size;
        window->is_ready = false;
        jobs->dealt++;
    }
}

/* For pages that no registered pin holds. */
static wfs_reason map(const wfs_mapped *self, const wfs_pages *pages, wfs_pin **pin)
{
    if (self->has_no_reader && self->state->processors > 1)
        *pin = wfs_mapper_visit(self->mapper, pages, grid_size(self->state->gpu, pages->source));
    return *pin ? WFS_NO_REASON : wfs_pin_map(pages, pin);
}

bool wfs_mapped_prepare(wfs_mapped *self)
{
    uint64_t number;
    if (!wfs_jobs_take(&self->jobs, &number))
        return false;
    wfs_window *w = &self->windows[number % WFS_WINDOWS_AHEAD];
    if (self->is_on_grid)
        w->pin = wfs_pin_find(self->pins, &w->pages);
    if (!w->pin)
        w->span.reason = map(self, &w->pages, &w->pin);
    w->is_ready = true;
    return true;
}

static int launch(wfs_mapped *self, CUdeviceptr to, char *from, unsigned long long length,
                  wfs_error *error)
{
    wfs_link *link = &self->state->link;
    const wfs_gpu *gpu = self->state->gpu;
    CUdeviceptr visible = (uintptr_t)from;
    if (!gpu->host_tables)
        WFS_CUDA_TRY(gpu->cu, "addressing a mapping", MemHostGetDevicePointer(&visible, from, 0));
    void *arguments[] = {&to, &visible, &length};
    unsigned blocks = (unsigned)wfs_min(wfs_divide_up(length, WFS_KERNEL_WORD * WFS_KERNEL_THREADS),
                                        WFS_KERNEL_BLOCKS);
    WFS_CUDA_TRY(gpu->cu, "launching the copy kernel",
                 LaunchKernel(self->kernel, blocks, 1, 1, WFS_KERNEL_THREADS, 1, 1, 0,
                              wfs_queue_stream(link->queue), arguments, NULL));
    link->traffic.kernel += length;
    return 0;
}

/* Copy engines are preferred where they can read the pages: kernels of two processes take turns. */
static int send_piece(wfs_mapped *self, uint64_t to, char *from, uint64_t length, wfs_error *error)
{
    wfs_link *link = &self->state->link;
    link->traffic.mapped += length;
    if (self->kernel)
        return launch(self, to, from, length, error);
    WFS_CUDA_TRY(self->state->gpu->cu, "copying",
                 MemcpyHtoDAsync(to, from, length, wfs_queue_stream(link->queue)));
    return 0;
}

static int send_pieces(wfs_mapped *self, const wfs_window *window, wfs_error *error)
{
    const wfs_transfer *transfer = self->state->transfer;
    const wfs_layout *layout = &transfer->layout;
    for (uint64_t at = window->span.start, length; at < window->span.end; at += length) {
        const wfs_target *target = &transfer->targets[wfs_transfer_seek(transfer, at)];
        uint64_t to = target->address + (at - target->offset);
        uint64_t gap = gap_at(layout, at);
        length = wfs_min(window->span.end, target->offset + target->length) - at;
        if (gap) {
            length = wfs_min(length, gap);
            WFS_CUDA_TRY(self->state->gpu->cu, "zeroing",
                         MemsetD8Async(to, 0, length, wfs_queue_stream(self->state->link.queue)));
            continue;
        }
        const wfs_range *range = &layout->ranges[wfs_layout_seek(layout, at)];
        uint64_t from = range->from + (at - range->offset) - window->pin->start;
        length = wfs_min(length, range->offset + range->length - at);
        WFS_TRY(send_piece(self, to, window->pin->bytes + from, length, error));
    }
    return 0;
}

static wfs_reason register_pin(wfs_mapped *self, wfs_pin *pin)
{
    const wfs_gpu *gpu = self->state->gpu;
    wfs_link *link = &self->state->link;
    wfs_reader_totals *totals = &self->state->readers;
    wfs_reason obstacle = wfs_mapped_obstacle(self);
    if (obstacle)
        return obstacle;
    /* Only now, since a load of which nothing is cached has no use for it. */
    if (!wfs_side_is_ready(gpu->side)) {
        if (self->stages_meanwhile && wfs_side_request(gpu->side))
            return WFS_SIDE_COMING;
        if (!wfs_side_await(gpu->side))
            return WFS_NO_SIDE;
        wfs_link_mark(link);
    }
    double began = wfs_now();
    if (!wfs_pin_reserve(self->pins, pin, &self->state->transfer->layout))
        return WFS_OVER_LIMIT;
    double reserved = wfs_now();
    if ((self->refusal = wfs_pin_register(self->pins, pin)) != CUDA_SUCCESS)
        return WFS_REFUSED;
    double now = wfs_now();
    double reading = (double)totals->time / 1e6;
    wfs_balancer_note(
        &link->balancer,
        &(wfs_balancer_step){.now = now,
                             .elapsed = now - link->noted_at,
                             .sent = link->sent - link->noted_sent,
                             .window = pin->length,
                             .registering = now - reserved,
                             .blocked = now - began,
                             .is_link_idle = wfs_queue_is_idle(link->queue),
                             .reader_rate = reading > 0 ? (double)totals->bytes / reading : 0,
                             .processors = staging_processors(self)});
    self->registering += now - reserved;
    wfs_link_mark(link);
    return WFS_NO_REASON;
}

/* Only while there is room, and the link still has work. PIN may be set even if this fails. */
static bool register_ahead(wfs_mapped *self, const wfs_pages *pages, uint64_t size, wfs_pin **pin)
{
    if (wfs_host_budget_headroom(self->state->gpu->account.host_budget) < size ||
        wfs_queue_is_idle(self->state->link.queue))
        return false;
    return map(self, pages, pin) == WFS_NO_REASON && register_pin(self, *pin) == WFS_NO_REASON;
}

void wfs_mapped_look_ahead(wfs_mapped *self)
{
    const wfs_gpu *gpu = self->state->gpu;
    /* Less is a tensor picked out, or one that the link is done with at once. */
    if (self->state->link.traffic.mapped < MIN_SHARED_WINDOW)
        return;
    wfs_pages next = self->windows[(self->jobs.sent - 1) % WFS_WINDOWS_AHEAD].pages;
    uint64_t size = grid_size(gpu, next.source);
    for (size_t i = 0; i < WFS_SERIES_AHEAD && wfs_pages_advance(&next, size); i++) {
        wfs_pin *pin = wfs_pin_find(self->pins, &next);
        bool is_over = !pin && !register_ahead(self, &next, size, &pin);
        wfs_pin_return(self->pins, pin);
        if (is_over)
            break;
    }
}

uint64_t wfs_mapped_backlog(const wfs_mapped *self)
{
    const wfs_upload_jobs *jobs = &self->jobs;
    const wfs_span *next = &self->windows[jobs->sent % WFS_WINDOWS_AHEAD].span;
    return wfs_jobs_pending(jobs)
               ? wfs_balancer_backlog(&self->state->link.balancer, next->end - next->start)
               : 0;
}

int wfs_mapped_send(wfs_mapped *self, wfs_error *error)
{
    wfs_link *link = &self->state->link;
    wfs_upload_jobs *jobs = &self->jobs;
    wfs_window *window = &self->windows[jobs->sent % WFS_WINDOWS_AHEAD];
    wfs_span *span = &window->span;
    if (self->has_no_reader && jobs->taken == jobs->sent)
        wfs_mapped_prepare(self);
    /* A window more than staging would top the link up to, so that mapping gets there first. */
    if (!wfs_jobs_pending(jobs) || !window->is_ready ||
        wfs_queue_depth(link->queue) == WFS_QUEUE_DEPTH ||
        link->queue->backlog > wfs_mapped_backlog(self) + 2 * self->window_size)
        return 0;
    assert(span->reason || window->pin);
    if (!span->reason && !window->pin->is_registered && !self->state->gpu->host_tables)
        span->reason = register_pin(self, window->pin);
    jobs->sent++;
    if (span->reason) {
        if (span->reason == WFS_REFUSED || span->reason == WFS_NO_SIDE)
            self->unmappable = span->reason;
        wfs_pin_return(self->pins, WFS_STEAL(window->pin));
        wfs_cursor_skip(&self->state->cursor, *span);
        return 1;
    }
    int result = send_pieces(self, window, error);
    wfs_batch batch = {span->start, span->end - span->start, .pin = WFS_STEAL(window->pin)};
    int issued = wfs_queue_issue(link->queue, batch, result < 0 ? NULL : error);
    link->sent += batch.length;
    WFS_TRY(result);
    WFS_TRY(issued);
    return 1;
}

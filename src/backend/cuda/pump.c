/* The loop of a copy to a GPU: its sender, its readers, and how it stops. */
#include "backend/cuda/pump.h"

#include <sched.h>

#include "base/clock.h"
#include "base/text.h"
#include "os/threads.h"

/* Enough reads in flight to hide a slow source's latency, even on few processors. */
#define WAITING_READERS 8
/* Microseconds that the readers must have spent waiting, before the source counts as slow. */
#define MIN_WAITED 10000
/* Beside the mapped path, more would slow its registrations by more than they stage. */
#define MAX_SHARING_READERS 8
/* From this many processors on, staging alone nears the link's speed. The sender then needs one to
 * itself, and a nap is long beside a turn of the ring. */
#define MANY_PROCESSORS 8

/* Seconds. A wait spins, where it may, and then naps for a share of its length so far. */
#define MAX_SPIN 500e-6
#define MIN_NAP 50e-6
#define MAX_NAP 2e-3
#define NAP_SHARE 8
/* Bytes in flight that the driver is left to wait for, which it does by spinning. */
#define LAST_BYTES (8 * WFS_MIB)

/* With less to send, staging is done before a side context would have paid for itself. */
#define MIN_BYTES_FOR_SIDE WFS_GIB
/* Seconds. Copies that follow one another more closely are taken for parts of one load. */
#define MAX_LOAD_PAUSE 0.5

typedef struct crew {
    wfs_pump pump;
    wfs_thread_group threads;
    atomic_size_t ranks;
    atomic_size_t working; /* readers of a later rank take no job */
    atomic_bool spins;
    atomic_bool is_over;
    bool may_spin; /* a spinning thread would use up no quota */
    bool is_closed;
    bool ends_for_side; /* the copy does, once the side context is ready */
    bool is_cancelled;
} crew;

/* One turn of a wait that began at SINCE. */
static void pause_since(const crew *c, double since)
{
    double waited = wfs_now() - since;
    double nap = waited / NAP_SHARE;
    if (c->spins && waited < MAX_SPIN)
        sched_yield();
    else
        wfs_sleep(nap < MIN_NAP ? MIN_NAP : nap < MAX_NAP ? nap : MAX_NAP);
}

static void read_jobs(void *context)
{
    crew *c = context;
    wfs_pump *pump = &c->pump;
    WFS_AUTO(wfs_reading) reading = {.io = pump->io};
    size_t rank = c->ranks++;
    for (double since = wfs_now(); !c->is_over && !pump->failed;) {
        if (rank < c->working && (wfs_mapped_prepare(pump) || wfs_staged_read(pump, &reading)))
            since = wfs_now();
        else
            pause_since(c, since);
    }
    pump->direct_bytes += reading.direct_bytes;
}

static size_t count_readers(const wfs_pump *pump, bool is_mapping)
{
    const wfs_ring *ring = pump->ring;
    size_t most = ring ? ring->readers : WFS_MAX_READERS;
    if (pump->gpu->settings.threads)
        return ring ? most : pump->gpu->settings.threads;
    if (ring && ring->kind == WFS_RING_DISK)
        return most;
    /* Mapping is several times as fast as a reader, so the context that it awaits goes first. */
    bool spares_one = is_mapping || pump->processors >= MANY_PROCESSORS ||
                      wfs_side_state_of(pump->gpu->side) == WFS_SIDE_COMING;
    size_t count = pump->processors - spares_one;
    if (is_mapping && !pump->span_count)
        count = wfs_min(count, MAX_SHARING_READERS);
    uint64_t busy = pump->processor_time;
    if (wfs_sub_sat(pump->read_time, busy) > wfs_max(2 * busy, MIN_WAITED))
        count = wfs_max(count, WAITING_READERS);
    return wfs_min(wfs_max(count, 1), most);
}

/* Starts one more reader if a job is waiting, so that a small copy starts few. */
static int hire(crew *c, wfs_error *error)
{
    const wfs_pump *pump = &c->pump;
    size_t count = c->threads.count;
    uint64_t windows = pump->is_alone ? 0 : pump->window_jobs.dealt;
    uint64_t jobs = windows + pump->slot_jobs.dealt;
    if (count >= c->working || count >= jobs ||
        jobs == wfs_min(pump->window_jobs.taken, windows) + pump->slot_jobs.taken)
        return 0;
    WFS_TRY(wfs_thread_group_start(&c->threads, count + 1, &pump->gpu->settings.numa, read_jobs, c,
                                   error));
    return c->threads.count > count;
}

static int deal(crew *c, const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_pump *pump = &c->pump;
    bool is_mapping = wfs_jobs_pending(&pump->window_jobs) || !pump->slot_jobs.dealt;
    c->working = count_readers(pump, is_mapping);
    c->spins = c->may_spin && !is_mapping;
    wfs_mapped_deal(pump, c->working);
    WFS_TRY(wfs_staged_deal(pump, c->working, progress, error));
    return hire(c, error);
}

static void retire(wfs_pump *pump)
{
    wfs_batch batch = wfs_queue_retire(pump->queue);
    pump->arrived += batch.slots;
    wfs_pin_return(pump->gpu, batch.pin);
}

/* Everything before this has been sent. */
static uint64_t first_unsent(const wfs_pump *pump)
{
    uint64_t first = pump->span_count ? pump->spans->start : pump->cursor;
    for (uint64_t i = pump->window_jobs.sent; i < pump->window_jobs.dealt; i++)
        first = wfs_min(first, pump->windows[i % WFS_WINDOWS_AHEAD].span.start);
    for (uint64_t i = pump->slot_jobs.sent; i < pump->slot_jobs.dealt; i++)
        first = wfs_min(first, pump->slots[i % pump->ring->slot_count].span.start);
    return first;
}

static int consume(wfs_pump *pump, wfs_error *error)
{
    const wfs_consumer *consumer = pump->consumer;
    if (!consumer)
        return 0;
    uint64_t arrived = wfs_min(first_unsent(pump), wfs_queue_first(pump->queue));
    return consumer->consume(consumer->context, arrived, &pump->limit, error);
}

/* Does what is due, and returns 1; or returns 0 if nothing is. */
static int advance(crew *c, const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_pump *pump = &c->pump;
    uint64_t before = pump->queue->retired + pump->queue->issued;
    int result;
    while ((result = wfs_queue_poll(pump->queue, error)) > 0)
        retire(pump);
    WFS_TRY(result);
    while ((result = wfs_staged_send(pump, error)) > 0)
        continue;
    WFS_TRY(result);
    WFS_TRY(consume(pump, error));
    int hired = c->is_closed ? 0 : deal(c, progress, error);
    WFS_TRY(hired);
    int mapped = wfs_mapped_send(pump, error);
    WFS_TRY(mapped);
    if (pump->queue->retired + pump->queue->issued == before)
        return hired || mapped;
    pump->gpu->sent_at = wfs_now();
    return 1;
}

/* Lets the readers finish the jobs that they have, and take no more. */
static void close_jobs(crew *c)
{
    c->pump.window_jobs.taken |= WFS_JOBS_CLOSED;
    c->pump.slot_jobs.taken |= WFS_JOBS_CLOSED;
    c->is_closed = true;
}

static bool has_work(const crew *c)
{
    const wfs_pump *pump = &c->pump;
    return wfs_jobs_pending(&pump->window_jobs) || wfs_jobs_pending(&pump->slot_jobs) ||
           (!c->is_closed && (pump->span_count || pump->cursor < pump->transfer->layout.length));
}

static int send_all(crew *c, const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_pump *pump = &c->pump;
    const wfs_transfer *transfer = pump->transfer;
    uint64_t least = wfs_max(transfer->done + 1, pump->consumer ? pump->consumer->least : 0);
    double since = wfs_now();
    double deadline = since + WFS_PROGRESS_PERIOD;
    while (!pump->failed) {
        /* Readers end while the last bytes travel. */
        c->is_over = !has_work(c);
        if (c->is_over && pump->is_alone)
            wfs_mapped_look_ahead(pump);
        if (c->is_over && (pump->is_alone || pump->queue->backlog <= LAST_BYTES))
            break;
        int advanced = advance(c, progress, error);
        WFS_TRY(advanced);
        if (advanced)
            since = wfs_now();
        else
            pause_since(c, since);
        bool is_stopping =
            c->is_cancelled ||
            (c->ends_for_side && wfs_side_state_of(pump->gpu->side) == WFS_SIDE_READY);
        /* A caller that stops and goes on again and again must get somewhere each time. */
        if (is_stopping && !c->is_closed && first_unsent(pump) >= least)
            close_jobs(c);
        if (c->is_cancelled || wfs_now() < deadline)
            continue;
        c->is_cancelled = wfs_progress_stops(
            progress, transfer->done + pump->sent - pump->queue->backlog, transfer->layout.length);
        deadline = wfs_now() + WFS_PROGRESS_PERIOD;
    }
    return 0;
}

/* Ends the readers, waits for the link, and gives back all that the copy has taken. */
static int finish(crew *c, wfs_error *error)
{
    wfs_pump *pump = &c->pump;
    wfs_gpu *gpu = pump->gpu;
    c->is_over = true;
    int result = wfs_queue_wait(pump->queue, error);
    wfs_thread_group_clear(&c->threads);
    while (wfs_queue_depth(pump->queue))
        retire(pump);
    for (size_t i = 0; i < WFS_WINDOWS_AHEAD; i++)
        wfs_pin_return(gpu, pump->windows[i].pin);
    wfs_queue_return(gpu, pump->queue);
    if (pump->ring)
        wfs_ring_return(gpu, pump->ring);
    gpu->sent_at = wfs_now();
    gpu->recent_bytes += pump->sent;
    wfs_pins_release_later(gpu);
    WFS_LOCK(&gpu->lock);
    gpu->pace = pump->pace;
    return result;
}

/* A read checks its source itself, but the link reads mapped pages as they are. */
static int verify_sources(const wfs_layout *layout, wfs_error *error)
{
    for (size_t i = 0; i < layout->source_count; i++) {
        WFS_TRY(wfs_source_hold(layout->sources[i], error));
        int result = wfs_source_verify(layout->sources[i], error);
        wfs_source_release(layout->sources[i]);
        WFS_TRY(result);
    }
    return 0;
}

static void explain(const crew *c, double seconds)
{
    static const char *const reasons[WFS_REASON_COUNT] = {
        [WFS_BY_OPTION] = "copy= or io= says so",
        [WFS_PIECES_SMALL] = "its pieces are small, or have to be decoded",
        [WFS_NOT_CACHED] = "it is not in the page cache",
        [WFS_OVER_LIMIT] = "host_limit= leaves no room to map it",
        [WFS_REFUSED] = "the file system or the driver refuses to map it",
        [WFS_OLD_MODULE] = "NVIDIA's kernel module is not known to be 570 or later",
        [WFS_TOO_FEW_BYTES] = "mapping needs a second context, which pays from 1 GiB on",
        [WFS_NO_SIDE] = "mapping needs a second context, which was not there yet or was refused",
        [WFS_MAPPING_SLOW] = "mapping is slower here",
        [WFS_LINK_IDLE] = "mapping alone would leave the link idle",
    };
    const wfs_pump *pump = &c->pump;
    wfs_log("%s: %s to a GPU in %.3f s (%.1f GB/s); processors: %zu",
            pump->transfer->layout.source_count ? wfs_source_path(*pump->transfer->layout.sources)
                                                : "zeros",
            wfs_format_size(pump->sent).text, seconds, (double)pump->sent / seconds / 1e9,
            pump->processors);
    if (pump->traffic.mapped)
        wfs_log("  mapped %s, which took %.3f s to register",
                wfs_format_size(pump->traffic.mapped).text, pump->registering);
    for (size_t i = 0; i < WFS_REASON_COUNT; i++)
        if (pump->staged_for[i])
            wfs_log("  staged %s: %s", wfs_format_size(pump->staged_for[i]).text, reasons[i]);
    wfs_error refusal;
    if (wfs_cuda_check(pump->gpu->cu, pump->refusal, "registering", &refusal) < 0)
        wfs_log("  %s", refusal.message);
}

static wfs_pace recall_pace(wfs_gpu *gpu)
{
    WFS_LOCK(&gpu->lock);
    return gpu->pace;
}

wfs_side_need wfs_side_need_of(const wfs_gpu *gpu, const wfs_transfer *transfer)
{
    const wfs_settings *settings = &gpu->settings;
    if (settings->copy == WFS_PATH_MAPPED || settings->pin || settings->tuning.side)
        return WFS_SIDE_FIRST;
    const wfs_layout *layout = &transfer->layout;
    uint64_t expected = layout->length - transfer->done;
    /* A program that copies one piece of a checkpoint usually copies the rest. */
    if (transfer->series && layout->source_count)
        expected = wfs_source_size(layout->sources[0]);
    if (wfs_now() - gpu->sent_at < MAX_LOAD_PAUSE)
        expected += gpu->recent_bytes;
    return expected >= MIN_BYTES_FOR_SIDE ? WFS_SIDE_SOON : WFS_SIDE_IF_READY;
}

static int run(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_consumer *consumer,
               bool ends_for_side, const wfs_progress_hook *progress, wfs_error *error)
{
    if (transfer->done == transfer->layout.length)
        return 0;
    double began = wfs_now();
    if (began - gpu->sent_at >= MAX_LOAD_PAUSE)
        gpu->recent_bytes = 0;
    WFS_TRY(wfs_layout_hold(&transfer->layout, error));
    wfs_processors processors = wfs_processors_find();
    crew c = {.pump = {.gpu = gpu,
                       .transfer = transfer,
                       .processors = processors.count,
                       .pace = recall_pace(gpu),
                       .consumer = consumer,
                       .cursor = transfer->done,
                       .limit = UINT64_MAX,
                       .side_need = wfs_side_need_of(gpu, transfer)},
              .ends_for_side = ends_for_side,
              .may_spin = processors.count >= MANY_PROCESSORS && !processors.is_quota};
    wfs_pump *pump = &c.pump;
    wfs_mapped_begin(pump);
    CUcontext context = pump->kernel ? wfs_side_context(gpu->side) : gpu->primary;
    WFS_AUTO(wfs_cuda_visit) visit = wfs_cuda_visit_begin(gpu->cu, context);
    WFS_TRY(wfs_queue_take(gpu, context, &pump->queue, error));
    int result = send_all(&c, progress, error);
    uint64_t done = first_unsent(pump);
    int finished = finish(&c, result < 0 ? NULL : error);
    WFS_TRY(result);
    WFS_TRY(finished);
    if (pump->failed)
        return wfs_fail_with(error, &pump->error);
    if (pump->traffic.mapped)
        WFS_TRY(verify_sources(&transfer->layout, error));
    if (gpu->settings.verbose)
        explain(&c, wfs_now() - began);
    pump->traffic.direct = pump->direct_bytes;
    wfs_traffic_add(&transfer->traffic, &pump->traffic);
    transfer->done = done;
    return c.is_cancelled && done < transfer->layout.length ? wfs_fail_stopped(error) : 0;
}

int wfs_pump_run(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_consumer *consumer,
                 const wfs_progress_hook *progress, wfs_error *error)
{
    return run(gpu, transfer, consumer, false, progress, error);
}

int wfs_pump_run_until_side(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_progress_hook *progress,
                            wfs_error *error)
{
    return run(gpu, transfer, NULL, true, progress, error);
}

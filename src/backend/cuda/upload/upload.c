#include "backend/cuda/upload/upload.h"

#include <sched.h>

#include "backend/cuda/upload/staged.h"
#include "base/clock.h"
#include "base/text.h"
#include "base/waits.h"
#include "os/threads.h"
#include "source/interrupt.h"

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
/* A sender that takes its time from the readers naps this long, divided by their number. In that
 * time they fill about a third of the ring, which one round then sends. */
#define STAGING_NAP 1e-3
/* Bytes in flight that the driver is left to wait for, which it does by spinning. */
#define LAST_BYTES (8 * WFS_MIB)

/* The bytes on which mapping wins back the making of a side context, on one processor. They grow
 * with the square of the processors, since staging also nears mapping's speed, which it has on so
 * many. */
#define STAGING_BREAK_EVEN (512 * WFS_MIB)
#define RIVAL_PROCESSORS 4
/* A series starts its readers anew for each piece, and is no faster on more processors than this.
 */
#define MAX_SERIES_PROCESSORS 2
/* A load that has sent this much in several copies usually sends the rest of its file too. */
#define MIN_SERIAL_LOAD (256 * WFS_MIB)
/* Seconds. Copies that follow one another more closely are taken for parts of one load. */
#define MAX_LOAD_PAUSE 0.5

/* The threads that map windows and fill slots. The sender writes the atomics, except `ranks`. */
typedef struct readers {
    wfs_thread_group threads;
    atomic_bool are_interrupted; /* a read that waits for a slow source is to give up */
    atomic_size_t ranks;         /* each reader takes the next */
    atomic_size_t working;       /* readers of a later rank take no job */
    atomic_bool spin;
    atomic_bool are_done;
    wfs_waits waits;
    bool may_spin; /* a spinning thread would use up no quota */
} readers;

typedef struct upload {
    wfs_upload_state state;
    wfs_mapped mapped;
    wfs_staged staged;
    readers readers;

    /* The sender's. */
    wfs_uploader *uploader;
    const wfs_consumer *consumer;
    const wfs_progress_hook *progress;
    double link_wait; /* seconds with nothing to do, and bytes in flight */
    bool is_cancelled;
    bool is_closed; /* no more is dealt */
} upload;

void wfs_uploader_init(wfs_uploader *uploader, const wfs_gpu *gpu)
{
    *uploader = (wfs_uploader){
        .gpu = gpu, .queues = {gpu, PTHREAD_MUTEX_INITIALIZER}, .lock = PTHREAD_MUTEX_INITIALIZER};
    wfs_pins_init(&uploader->pins, gpu);
    wfs_rings_init(&uploader->rings, gpu);
    wfs_mapper_init(&uploader->mapper, &uploader->pins);
}

void wfs_uploader_clear(wfs_uploader *uploader, bool was_reset)
{
    wfs_mapper_clear(&uploader->mapper);
    wfs_pins_clear(&uploader->pins);
    wfs_rings_clear(&uploader->rings);
    if (!was_reset)
        wfs_queues_clear(&uploader->queues);
}

/* One step of a wait that began at SINCE. */
static void pause_since(const upload *u, double since)
{
    double waited = wfs_now() - since;
    if (u->readers.spin && waited < MAX_SPIN) {
        sched_yield();
        return;
    }
    double nap = waited / NAP_SHARE;
    if (nap < MIN_NAP)
        nap = MIN_NAP;
    if (nap > MAX_NAP)
        nap = MAX_NAP;
    wfs_sleep(nap);
}

static void read_jobs(void *context)
{
    upload *u = context;
    WFS_AUTO(wfs_reading) reading = {.io = u->state.io};
    WFS_INTERRUPTIBLE(wfs_is_flag_set, &u->readers.are_interrupted);
    WFS_COUNT_WAITS(u->state.gpu->settings.verbose ? &u->readers.waits : NULL);
    size_t rank = u->readers.ranks++;
    for (double since = wfs_now(); !u->readers.are_done && !u->state.readers.failed;) {
        if (rank < u->readers.working &&
            (wfs_mapped_prepare(&u->mapped) || wfs_staged_read(&u->staged, &reading)))
            since = wfs_now();
        else
            pause_since(u, since);
    }
    u->state.readers.direct_bytes += reading.direct_bytes;
}

static size_t count_readers(const upload *u, bool is_mapping)
{
    const wfs_upload_state *state = &u->state;
    const wfs_ring *ring = u->staged.ring;
    uint64_t threads = state->gpu->settings.threads;
    if (ring && (threads || ring->kind == WFS_RING_DISK))
        return ring->readers;
    if (threads)
        return threads;
    bool spares_one = is_mapping || state->processors >= MANY_PROCESSORS ||
                      wfs_mapped_obstacle(&u->mapped) == WFS_SIDE_COMING;
    size_t count = state->processors - spares_one;
    if (is_mapping && !state->cursor.skipped_count)
        count = wfs_min(count, MAX_SHARING_READERS);
    uint64_t busy = state->readers.processor_time;
    if (wfs_sub_sat(state->readers.time, busy) > wfs_max(2 * busy, MIN_WAITED))
        count = wfs_max(count, WAITING_READERS);
    return wfs_min(wfs_max(count, 1), ring ? ring->readers : WFS_MAX_READERS);
}

/* Starts one more reader if a job is waiting, so that a small copy starts few. 1 if it did. */
static int start_reader(upload *u, wfs_error *error)
{
    wfs_thread_group *threads = &u->readers.threads;
    size_t count = threads->count;
    uint64_t windows = u->mapped.has_no_reader ? 0 : u->mapped.jobs.dealt;
    uint64_t dealt = windows + u->staged.jobs.dealt;
    uint64_t taken = wfs_min(u->mapped.jobs.taken, windows) + u->staged.jobs.taken;
    if (count >= u->readers.working || count >= dealt || taken == dealt)
        return 0;
    WFS_TRY(wfs_thread_group_start(threads, count + 1, &u->state.gpu->settings.numa, read_jobs, u,
                                   error));
    return threads->count > count;
}

/* 1 if it started a reader. */
static int deal(upload *u, wfs_error *error)
{
    if (u->is_closed)
        return 0;
    bool is_mapping = wfs_jobs_pending(&u->mapped.jobs) || !u->staged.jobs.dealt;
    size_t count = count_readers(u, is_mapping);
    u->readers.working = count;
    u->readers.spin = u->readers.may_spin && !is_mapping;
    wfs_mapped_deal(&u->mapped, count);
    WFS_TRY(wfs_staged_deal(&u->staged, count, u->progress, error));
    return start_reader(u, error);
}

static void retire(upload *u)
{
    wfs_batch batch = wfs_queue_retire(u->state.link.queue);
    u->staged.arrived += batch.slots;
    wfs_pin_return(&u->uploader->pins, batch.pin);
}

/* Everything before this has been sent. */
static uint64_t first_unsent(const upload *u)
{
    const wfs_cursor *cursor = &u->state.cursor;
    const wfs_mapped *mapped = &u->mapped;
    const wfs_staged *staged = &u->staged;
    uint64_t first = cursor->skipped_count ? cursor->skipped->start : cursor->at;
    for (uint64_t i = mapped->jobs.sent; i < mapped->jobs.dealt; i++)
        first = wfs_min(first, mapped->windows[i % WFS_WINDOWS_AHEAD].span.start);
    for (uint64_t i = staged->jobs.sent; i < staged->jobs.dealt; i++)
        first = wfs_min(first, staged->slots[i % staged->ring->slot_count].span.start);
    return first;
}

static int consume(upload *u, wfs_error *error)
{
    const wfs_consumer *consumer = u->consumer;
    if (!consumer)
        return 0;
    uint64_t arrived = wfs_min(first_unsent(u), wfs_queue_first(u->state.link.queue));
    return consumer->consume(consumer->context, arrived, &u->state.cursor.limit, error);
}

/* Does what is due, and returns 1; or returns 0 if nothing is. */
static int advance(upload *u, wfs_error *error)
{
    const wfs_queue *queue = u->state.link.queue;
    uint64_t before = queue->retired + queue->issued;
    int result;
    while ((result = wfs_queue_poll(queue, error)) > 0)
        retire(u);
    WFS_TRY(result);
    while ((result = wfs_staged_send(&u->staged, error)) > 0)
        continue;
    WFS_TRY(result);
    WFS_TRY(consume(u, error));
    int started = deal(u, error);
    WFS_TRY(started);
    int mapped = wfs_mapped_send(&u->mapped, error);
    WFS_TRY(mapped);
    if (queue->retired + queue->issued == before)
        return started || mapped;
    u->uploader->pins.sent_at = wfs_now();
    return 1;
}

static bool has_work(const upload *u)
{
    const wfs_cursor *cursor = &u->state.cursor;
    if (wfs_jobs_pending(&u->mapped.jobs) || wfs_jobs_pending(&u->staged.jobs))
        return true;
    return !u->is_closed && (cursor->skipped_count || cursor->at < cursor->end);
}

/* If the upload is to stop, lets the readers finish the jobs that they have, and take no more. */
static void close_if_stopping(upload *u)
{
    if (u->is_closed || !u->is_cancelled)
        return;
    /* A caller that stops and goes on again and again must get somewhere each time. */
    const wfs_consumer *consumer = u->consumer;
    if (first_unsent(u) < wfs_max(u->state.transfer->done + 1, consumer ? consumer->least : 0))
        return;
    u->mapped.jobs.taken |= WFS_JOBS_CLOSED;
    u->staged.jobs.taken |= WFS_JOBS_CLOSED;
    u->is_closed = true;
}

static bool is_in_readers_way(const upload *u)
{
    const wfs_upload_state *state = &u->state;
    return state->processors < MANY_PROCESSORS && !u->consumer && u->staged.ring &&
           u->staged.ring->kind != WFS_RING_SMALL && !wfs_jobs_pending(&u->mapped.jobs) &&
           state->cursor.at < state->cursor.end;
}

static void pause_sending(upload *u, double since)
{
    double began = wfs_now();
    if (is_in_readers_way(u))
        wfs_sleep(STAGING_NAP / (double)u->state.processors);
    else
        pause_since(u, since);
    if (wfs_queue_depth(u->state.link.queue))
        u->link_wait += wfs_now() - began;
}

static int send_all(upload *u, wfs_error *error)
{
    const wfs_transfer *transfer = u->state.transfer;
    const wfs_link *link = &u->state.link;
    double since = wfs_now();
    double report_at = since + WFS_PROGRESS_PERIOD;
    while (!u->state.readers.failed) {
        /* Readers end while the last bytes travel. */
        u->readers.are_done = !has_work(u);
        if (u->readers.are_done && u->mapped.has_no_reader) {
            wfs_mapped_look_ahead(&u->mapped);
            break;
        }
        if (u->readers.are_done && link->queue->backlog <= LAST_BYTES)
            break;
        int advanced = advance(u, error);
        WFS_TRY(advanced);
        if (advanced)
            since = wfs_now();
        else
            pause_sending(u, since);
        close_if_stopping(u);
        if (u->is_cancelled || wfs_now() < report_at)
            continue;
        uint64_t arrived = transfer->done + link->sent - link->queue->backlog;
        u->is_cancelled = wfs_progress_stops(u->progress, arrived, transfer->layout.length);
        u->readers.are_interrupted = u->is_cancelled;
        report_at = wfs_now() + WFS_PROGRESS_PERIOD;
    }
    return 0;
}

/* Ends the readers, waits for the link, and gives back all that the upload has taken. */
static int finish(upload *u, wfs_error *error)
{
    wfs_uploader *uploader = u->uploader;
    wfs_link *link = &u->state.link;
    u->readers.are_done = true;
    u->readers.are_interrupted = true;
    double began = wfs_now();
    int result = wfs_queue_wait(link->queue, error);
    u->link_wait += wfs_now() - began;
    wfs_thread_group_clear(&u->readers.threads);
    while (wfs_queue_depth(link->queue))
        retire(u);
    for (size_t i = 0; i < WFS_WINDOWS_AHEAD; i++)
        wfs_pin_return(&uploader->pins, u->mapped.windows[i].pin);
    wfs_queue_return(&uploader->queues, link->queue);
    if (u->staged.ring)
        wfs_ring_return(&uploader->rings, u->staged.ring);
    uploader->recent_bytes += link->sent;
    uploader->pins.sent_at = wfs_now();
    wfs_pins_release_later(&uploader->pins);
    WFS_LOCK(&uploader->lock);
    uploader->balancer = link->balancer;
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

static void explain(const upload *u, double seconds)
{
    static const char *const reasons[WFS_REASON_COUNT] = {
        [WFS_BY_OPTION] = "copy= or io= says so",
        [WFS_PIECES_SMALL] = "its pieces are small, or have to be decoded",
        [WFS_NOT_CACHED] = "it is not in the page cache",
        [WFS_OVER_LIMIT] = "host_limit= leaves no room to map it",
        [WFS_REFUSED] = "the file system or the driver refuses to map it",
        [WFS_OLD_MODULE] = "NVIDIA's kernel module is not known to be 570 or later",
        [WFS_TOO_FEW_BYTES] = "mapping needs a second context, which this load would not repay",
        [WFS_SIDE_COMING] = "mapping needs a second context, which was being made",
        [WFS_NO_SIDE] = "mapping needs a second context, which could not be had",
        [WFS_MAPPING_SLOW] = "mapping is slower here",
        [WFS_LINK_IDLE] = "mapping alone would leave the link idle",
    };
    const wfs_link *link = &u->state.link;
    wfs_transfer_log(u->state.transfer, "a GPU", link->sent, seconds, u->state.processors);
    wfs_waits_log(&u->readers.waits, u->readers.ranks);
    wfs_log("  waited %.3f s for the link", u->link_wait);
    if (link->traffic.mapped)
        wfs_log("  mapped %s, which took %.3f s to register", WFS_SIZE(link->traffic.mapped),
                u->mapped.registering);
    for (size_t i = 0; i < WFS_REASON_COUNT; i++)
        if (u->staged.bytes_for[i])
            wfs_log("  staged %s: %s", WFS_SIZE(u->staged.bytes_for[i]), reasons[i]);
    wfs_error refusal;
    if (wfs_cuda_check(u->state.gpu->cu, u->mapped.refusal, "registering", &refusal) < 0)
        wfs_log("  %s", refusal.message);
}

static bool continues_a_load(const wfs_uploader *uploader)
{
    return wfs_now() - uploader->pins.sent_at < MAX_LOAD_PAUSE;
}

bool wfs_upload_repays_side(const wfs_uploader *uploader, const wfs_transfer *transfer,
                            uint64_t (*break_even)(uint64_t processors))
{
    const wfs_settings *settings = &uploader->gpu->settings;
    if (settings->copy == WFS_PATH_MAPPED || settings->pin || settings->tuning.side)
        return true;
    const wfs_layout *layout = &transfer->layout;
    uint64_t before = continues_a_load(uploader) ? uploader->recent_bytes : 0;
    uint64_t expected = before + layout->length - transfer->done;
    if ((transfer->series || before >= MIN_SERIAL_LOAD) && layout->source_count)
        expected += wfs_source_size(layout->sources[0]);
    if (expected < break_even(1))
        return false;
    uint64_t processors = wfs_processors_find().count;
    if (settings->threads)
        processors = wfs_min(processors, settings->threads);
    if (transfer->series)
        processors = wfs_min(processors, MAX_SERIES_PROCESSORS);
    return expected >= break_even(processors);
}

static uint64_t staging_break_even(uint64_t processors)
{
    return STAGING_BREAK_EVEN * processors * wfs_min(processors, RIVAL_PROCESSORS);
}

static wfs_balancer recall_balancer(wfs_uploader *uploader)
{
    WFS_LOCK(&uploader->lock);
    return uploader->balancer;
}

static void begin(upload *u, const wfs_transfer *transfer)
{
    wfs_uploader *uploader = u->uploader;
    if (!continues_a_load(uploader))
        uploader->recent_bytes = 0;
    wfs_processors processors = wfs_processors_find();
    u->readers.may_spin = processors.count >= MANY_PROCESSORS && !processors.is_quota;

    wfs_upload_state *state = &u->state;
    state->gpu = uploader->gpu;
    state->transfer = transfer;
    state->processors = processors.count;
    state->cursor = (wfs_cursor){transfer->done, transfer->layout.length, UINT64_MAX};
    state->link.balancer = recall_balancer(uploader);

    u->staged.state = state;
    u->staged.mapped = &u->mapped;
    u->staged.rings = &uploader->rings;
    u->mapped.state = state;
    u->mapped.pins = &uploader->pins;
    u->mapped.mapper = &uploader->mapper;
    u->mapped.wants_side = wfs_side_is_ready(uploader->gpu->side) ||
                           wfs_upload_repays_side(uploader, transfer, staging_break_even);
    u->mapped.has_consumer = u->consumer != NULL;
    wfs_mapped_begin(&u->mapped);
}

int wfs_upload(wfs_uploader *uploader, wfs_transfer *transfer, const wfs_consumer *consumer,
               const wfs_progress_hook *progress, wfs_error *error)
{
    const wfs_gpu *gpu = uploader->gpu;
    if (transfer->done == transfer->layout.length)
        return 0;
    double began = wfs_now();
    WFS_TRY(wfs_transfer_prepare(transfer, &gpu->settings, progress, error));
    upload u = {.uploader = uploader, .consumer = consumer, .progress = progress};
    begin(&u, transfer);
    wfs_link *link = &u.state.link;
    CUcontext context = u.mapped.kernel ? wfs_side_context(gpu->side) : gpu->primary;
    WFS_AUTO(wfs_cuda_visit) visit = wfs_cuda_visit_begin(gpu->cu, context);
    WFS_TRY(wfs_queue_take(&uploader->queues, context, &link->queue, error));
    int result = send_all(&u, error);
    uint64_t done = first_unsent(&u);
    int finished = finish(&u, result < 0 ? NULL : error);
    WFS_TRY(result);
    WFS_TRY(finished);
    if (u.state.readers.failed)
        return wfs_fail_with(error, &u.state.readers.error);
    if (link->traffic.mapped)
        WFS_TRY(verify_sources(&transfer->layout, error));
    if (gpu->settings.verbose)
        explain(&u, wfs_now() - began);
    link->traffic.direct = u.state.readers.direct_bytes;
    wfs_traffic_add(&transfer->traffic, &link->traffic);
    transfer->done = done;
    if (done < transfer->layout.length)
        return wfs_fail_stopped(error);
    return 0;
}

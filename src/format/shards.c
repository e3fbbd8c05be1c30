#include "format/shards.h"

#include <sys/resource.h>

#include "base/clock.h"
#include "base/path.h"
#include "base/size.h"
#include "format/files/unread.h"
#include "format/reader.h"
#include "format/unfinished.h"
#include "os/parallel.h"
#include "source/interrupt.h"

/* Shards that are read at once. A header takes three round trips, so this turns 200 of them into
 * the time of seven. */
#define WINDOW 32
/* Seconds of waiting for one shard, below which threads would cost more than they save. */
#define MIN_WAIT 1e-3

/* What the file is, if that is something that weightfs knows and does not read. */
static const char *unread_format(const wfs_builder *builder, const wfs_head *head)
{
    const char *by_content = wfs_unread_by_content(head);
    return by_content ? by_content
                      : wfs_unread_by_name(wfs_path_name(wfs_source_path(builder->source)));
}

static int fail_unrecognised(const wfs_builder *builder, const wfs_head *head, wfs_error *error)
{
    const char *cause = wfs_head_diagnose(head);
    if (!cause)
        cause = unread_format(builder, head);
    if (!cause)
        cause = wfs_unread_wrapping(head);
    if (cause)
        return wfs_builder_fail(builder, error, "%s", cause);
    if (head->length < 10)
        return wfs_builder_truncated(builder, 10, error);
    return wfs_builder_fail(
        builder, error,
        "not a safetensors, GGUF, PyTorch, ONNX or NumPy file, or its start is damaged");
}

static int read_held_shard(wfs_builder *builder, wfs_error *error)
{
    wfs_head head;
    WFS_TRY(wfs_source_check_finished(builder->source, error));
    WFS_TRY(wfs_head_read(builder->source, &head, error));
    const wfs_reader *reader = wfs_reader_of(wfs_source_path(builder->source), &head);
    if (!reader)
        return fail_unrecognised(builder, &head, error);
    wfs_manifest *manifest = builder->manifest;
    if (manifest->format && manifest->format != reader->format)
        return wfs_builder_fail(builder, error, "it is %s, but the shards before it are %s",
                                reader->format, manifest->format);
    manifest->format = reader->format;
    builder->head = &head;
    int result = reader->read(builder, error);
    builder->head = NULL;
    /* Some of those start as a file that weightfs reads does. */
    const char *unread = result == -EIO ? unread_format(builder, &head) : NULL;
    if (unread)
        return wfs_builder_fail(builder, error, "%s", unread);
    return result < 0 ? result : wfs_builder_tell_left_out(builder, error);
}

static int read_shard(wfs_builder *builder, wfs_source *source, size_t shard, wfs_error *error)
{
    builder->shard = shard;
    builder->source = source;
    WFS_TRY(wfs_source_hold(source, error));
    int result = read_held_shard(builder, error);
    wfs_source_release(source);
    return result;
}

int wfs_shard_read(wfs_builder *builder, size_t shard, wfs_error *error)
{
    return read_shard(builder, builder->manifest->sources[shard], shard, error);
}

/* Shards that are being read ahead, each into a manifest of its own. */
typedef struct window {
    const wfs_manifest *whole;
    size_t first;
    size_t count;
    atomic_bool is_interrupted; /* the caller's answer, for the other threads */
    wfs_builder parts[WINDOW];  /* without a manifest where that failed */
} window;

static void window_clear(window *w)
{
    for (size_t i = 0; i < w->count; i++)
        wfs_builder_clear(&w->parts[i]);
}

static bool watch_interrupt(void *context)
{
    window *w = context;
    if (wfs_is_interrupted())
        w->is_interrupted = true;
    return w->is_interrupted;
}

/* A part that fails is left without a manifest, and is read again in turn. */
static int read_part(void *context, uint64_t number, void *scratch, wfs_error *error)
{
    window *w = context;
    WFS_INTERRUPTIBLE(wfs_is_flag_set, &w->is_interrupted);
    wfs_builder *part = &w->parts[number];
    size_t shard = w->first + number;
    *part = (wfs_builder){.manifest = wfs_manifest_new(0), .shard_count = w->whole->shard_count};
    if (part->manifest && read_shard(part, w->whole->sources[shard], shard, error) < 0)
        wfs_manifest_unref(WFS_STEAL(part->manifest));
    return 0;
}

/* Warnings and errors depend on the shards before, so a part that has any is read again in turn. */
static bool can_merge(const wfs_builder *builder, const wfs_builder *part)
{
    const wfs_manifest *whole = builder->manifest;
    const wfs_manifest *manifest = part->manifest;
    return manifest && !manifest->warning_count && !part->repeated &&
           manifest->format == whole->format &&
           manifest->tensor_count <= WFS_MAX_TENSORS - whole->tensor_count;
}

static int merge(wfs_builder *builder, wfs_builder *part, wfs_error *error)
{
    wfs_manifest *whole = builder->manifest;
    wfs_manifest *manifest = part->manifest;
    builder->source = part->source;
    whole->training_state |= manifest->training_state;
    for (size_t i = 0; i < manifest->metadata_count; i++)
        WFS_TRY(wfs_builder_metadatum(builder, manifest->metadata[i], error));
    wfs_pool_absorb(&whole->pool, &manifest->pool);
    for (size_t i = 0; i < manifest->tensor_count; i++)
        if (!WFS_APPEND(whole->tensors, whole->tensor_count, manifest->tensors[i]))
            return wfs_fail_memory(error);
    return 0;
}

static int read_window(wfs_builder *builder, size_t first, size_t count, wfs_error *error)
{
    WFS_AUTO(window) w = {.whole = builder->manifest, .first = first, .count = count};
    wfs_loop loop = {read_part,
                     &w,
                     count,
                     .threads = count,
                     .watch = watch_interrupt,
                     .period = WFS_INTERRUPT_PERIOD};
    WFS_TRY(wfs_loop_run(&loop, NULL, error));
    if (w.is_interrupted)
        return wfs_fail_interrupted(error, wfs_source_path(w.whole->sources[first]));
    for (size_t i = 0; i < count; i++)
        WFS_TRY(can_merge(builder, &w.parts[i]) ? merge(builder, &w.parts[i], error)
                                                : wfs_shard_read(builder, first + i, error));
    return 0;
}

/* What this thread has done so far. */
typedef struct effort {
    double wall;
    double busy;
    long sleeps;
} effort;

static effort effort_now(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return (effort){
        .wall = wfs_now(), .busy = wfs_clock(CLOCK_THREAD_CPUTIME_ID), .sleeps = usage.ru_nvcsw};
}

/* Reading at once multiplies the memory that parsing takes, so it is only for hiding latency. */
static bool has_mostly_waited(const effort *before)
{
    effort now = effort_now();
    double busy = now.busy - before->busy;
    double waited = now.wall - before->wall - busy;
    return now.sleeps > before->sleeps && waited > MIN_WAIT && waited > busy;
}

int wfs_shards_read(wfs_builder *builder, wfs_error *error)
{
    const wfs_manifest *manifest = builder->manifest;
    for (size_t shard = 0; shard < manifest->shard_count;) {
        effort before = effort_now();
        WFS_TRY(wfs_shard_read(builder, shard, error));
        shard++;
        /* The last is read in turn, since its reader may check the whole. */
        size_t count = wfs_min(wfs_sub_sat(manifest->shard_count, shard + 1), WINDOW);
        bool waits = wfs_source_has_high_latency(builder->source) || has_mostly_waited(&before);
        if (count > 1 && !builder->verifies && waits) {
            WFS_TRY(read_window(builder, shard, count, error));
            shard += count;
        }
    }
    return 0;
}

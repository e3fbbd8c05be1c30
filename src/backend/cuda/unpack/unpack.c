#include "backend/cuda/unpack/unpack.h"

#include "backend/cuda/unpack/plan.h"
#include "base/text.h"

#define DOING "unpacking"
/* What a processor decodes while a side context is made. */
#define DECODING_BREAK_EVEN (192 * WFS_MIB)

extern const unsigned char wfs_unpack_kernel_image[];
static const wfs_kernel unpack_kernel = {WFS_UNPACK_KERNEL, wfs_unpack_kernel_image,
                                         WFS_UNPACK_NAME};

typedef struct unpacking {
    wfs_uploader *uploader;
    const wfs_gpu *gpu;
    const wfs_transfer *given;
    const wfs_progress_hook *progress;
    CUfunction kernel;
    CUdeviceptr ring; /* the kernel's word for damage follows it */
    wfs_queue *queue; /* of launches, in the side context, whose lengths count steps */
    wfs_unpack_plan plan;
    size_t launched;
    size_t finished;
} unpacking;

static void unpacking_clear(unpacking *u)
{
    if (u->queue) {
        wfs_queue_wait(u->queue, NULL);
        while (wfs_queue_depth(u->queue))
            wfs_queue_retire(u->queue);
        wfs_queue_return(&u->uploader->queues, u->queue);
    }
    if (u->ring)
        wfs_scratch_return(&u->uploader->pins, u->ring);
    wfs_unpack_plan_clear(&u->plan);
}

static bool is_due(const unpacking *u, size_t step, uint64_t arrived)
{
    return step < u->plan.count && u->plan.steps[step].needs <= arrived;
}

static int launch(unpacking *u, uint64_t arrived, wfs_error *error)
{
    wfs_unpack_launch arguments = {u->ring, u->ring + WFS_UNPACK_RING, u->launched};
    unsigned count = 0;
    for (; count < WFS_UNPACK_JOBS && is_due(u, u->launched, arrived); count++)
        arguments.jobs[count] = u->plan.steps[u->launched++].job;
    WFS_AUTO(wfs_cuda_visit) visit = wfs_side_visit(u->gpu->side);
    WFS_CUDA_TRY(u->gpu->cu, DOING,
                 LaunchKernel(u->kernel, count, 1, 1, WFS_UNPACK_THREADS, 1, 1, 0,
                              wfs_queue_stream(u->queue), (void *[]){&arguments}, NULL));
    return 0;
}

static int consume(void *context, uint64_t arrived, uint64_t *limit, wfs_error *error)
{
    unpacking *u = context;
    int result;
    while ((result = wfs_queue_poll(u->queue, error)) > 0)
        u->finished += wfs_queue_retire(u->queue).length;
    WFS_TRY(result);
    while (is_due(u, u->launched, arrived) && wfs_queue_depth(u->queue) < WFS_QUEUE_DEPTH) {
        size_t before = u->launched;
        WFS_TRY(launch(u, arrived, error));
        WFS_TRY(wfs_queue_issue(u->queue, (wfs_batch){.length = u->launched - before}, error));
    }
    *limit = wfs_unpack_plan_limit(&u->plan, u->finished);
    return 0;
}

static int report(void *context, uint64_t carried, uint64_t total)
{
    const unpacking *u = context;
    uint64_t done = u->finished ? u->plan.steps[u->finished - 1].offset : u->given->done;
    return wfs_progress_stops(u->progress, wfs_max(done, wfs_min(carried, u->given->layout.length)),
                              u->given->layout.length);
}

/* The processor's decoder says which file and block that is, and what is wrong with it. */
static int fail_damaged(const unpacking *u, uint64_t step, wfs_error *error)
{
    const wfs_layout *layout = &u->given->layout;
    uint64_t offset = u->plan.steps[wfs_min(step, u->plan.count - 1)].offset;
    WFS_TRY(wfs_read_ranges(layout, offset, &(char){0}, 1, NULL, error));
    const wfs_range *range = &layout->ranges[wfs_layout_seek(layout, offset)];
    return wfs_fail(error, EIO, "%s: a block was damaged on its way to the GPU",
                    wfs_source_path(layout->sources[range->source]));
}

static int decode_rest(unpacking *u, wfs_error *error)
{
    while (is_due(u, u->launched, u->plan.carried.done))
        WFS_TRY(launch(u, u->plan.carried.done, error));
    uint64_t damaged = WFS_NO_DAMAGE;
    WFS_AUTO(wfs_cuda_visit) visit = wfs_side_visit(u->gpu->side);
    WFS_CUDA_TRY(u->gpu->cu, DOING,
                 MemcpyDtoHAsync(&damaged, u->ring + WFS_UNPACK_RING, sizeof(damaged),
                                 wfs_queue_stream(u->queue)));
    WFS_TRY(wfs_queue_wait(u->queue, error));
    if (damaged == WFS_NO_DAMAGE)
        return 0;
    return fail_damaged(u, damaged, error);
}

static int open_queue(unpacking *u, wfs_error *error)
{
    CUcontext context = wfs_side_context(u->gpu->side);
    WFS_AUTO(wfs_cuda_visit) visit = wfs_cuda_visit_begin(u->gpu->cu, context);
    WFS_TRY(wfs_queue_take(&u->uploader->queues, context, &u->queue, error));
    WFS_CUDA_TRY(u->gpu->cu, DOING,
                 MemsetD8Async(u->ring + WFS_UNPACK_RING, UINT8_MAX, sizeof(uint64_t),
                               wfs_queue_stream(u->queue)));
    return 0;
}

static int run(unpacking *u, wfs_transfer *transfer, wfs_error *error)
{
    wfs_unpack_plan *plan = &u->plan;
    WFS_TRY(wfs_layout_hold(&transfer->layout, error));
    WFS_TRY(wfs_unpack_plan_make(plan, transfer, u->ring, error));
    WFS_TRY(open_queue(u, error));
    wfs_consumer consumer = {consume, u, plan->count ? plan->steps->needs : 0};
    int result =
        wfs_upload(u->uploader, &plan->carried, &consumer, &(wfs_progress_hook){report, u}, error);
    if (result < 0 && result != -ECANCELED)
        return result;
    WFS_TRY(decode_rest(u, error));
    if (u->gpu->settings.verbose)
        wfs_log("  those are packed, and were decoded on the GPU");
    wfs_traffic_add(&transfer->traffic, &plan->carried.traffic);
    transfer->done = wfs_unpack_plan_done(plan, u->launched);
    return result;
}

static uint64_t decoding_break_even(uint64_t processors)
{
    return DECODING_BREAK_EVEN * processors;
}

/* The kernel runs in the side context. */
static bool has_side(const wfs_uploader *uploader, const wfs_transfer *transfer)
{
    wfs_side *side = uploader->gpu->side;
    if (wfs_side_is_ready(side))
        return true;
    bool is_repaid = wfs_upload_repays_side(uploader, transfer, decoding_break_even);
    if (is_repaid && wfs_side_await(side))
        return true;
    if (uploader->gpu->settings.verbose)
        wfs_log("the processor unpacks, since the GPU would need a second context, which %s",
                is_repaid ? "could not be had" : "this load would not repay");
    return false;
}

int wfs_unpack_and_send(wfs_uploader *uploader, wfs_transfer *transfer,
                        const wfs_progress_hook *progress, wfs_error *error)
{
    WFS_AUTO(unpacking) u = {uploader, uploader->gpu, transfer, progress};
    if (wfs_unpack_is_worthwhile(transfer) && has_side(uploader, transfer))
        u.kernel = wfs_side_kernel(u.gpu->side, &unpack_kernel, transfer->targets->address);
    if (u.kernel)
        u.ring = wfs_scratch_take(&uploader->pins, WFS_UNPACK_RING + sizeof(uint64_t));
    if (u.ring)
        return run(&u, transfer, error);
    return wfs_upload(uploader, transfer, NULL, progress, error);
}

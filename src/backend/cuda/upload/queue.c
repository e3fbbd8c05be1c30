#include "backend/cuda/upload/queue.h"

#include "base/size.h"

#define DEFAULT_STREAMS 2

static void free_queue(wfs_queue *queue)
{
    for (size_t i = 0; i < WFS_QUEUE_DEPTH && queue->events[i]; i++)
        queue->cu->EventDestroy(queue->events[i]);
    for (size_t i = 0; i < queue->stream_count; i++)
        queue->cu->StreamDestroy(queue->streams[i]);
    free(queue);
}

static int open_queue(wfs_queue *queue, const wfs_gpu *gpu, CUcontext context, wfs_error *error)
{
    uint64_t tuned = gpu->settings.tuning.streams;
    queue->cu = gpu->cu;
    queue->context = context;
    WFS_AUTO(wfs_cuda_visit) visit = wfs_cuda_visit_begin(gpu->cu, context);
    for (; queue->stream_count < wfs_min(tuned ? tuned : DEFAULT_STREAMS, WFS_MAX_STREAMS);
         queue->stream_count++)
        WFS_CUDA_TRY(gpu->cu, "making a stream",
                     StreamCreate(&queue->streams[queue->stream_count], CU_STREAM_NON_BLOCKING));
    for (size_t i = 0; i < WFS_QUEUE_DEPTH; i++)
        WFS_CUDA_TRY(gpu->cu, "making an event",
                     EventCreate(&queue->events[i], CU_EVENT_DISABLE_TIMING));
    return 0;
}

static wfs_queue *take_spare(wfs_queues *queues)
{
    WFS_LOCK(&queues->lock);
    wfs_queue *queue = queues->spare;
    if (queue)
        queues->spare = queue->next;
    return queue;
}

int wfs_queue_take(wfs_queues *queues, CUcontext context, wfs_queue **queue, wfs_error *error)
{
    if (context == queues->gpu->primary && (*queue = take_spare(queues)))
        return 0;
    wfs_queue *made = calloc(1, sizeof(*made));
    if (!made)
        return wfs_fail_memory(error);
    int result = open_queue(made, queues->gpu, context, error);
    if (result < 0)
        free_queue(made);
    else
        *queue = made;
    return result;
}

void wfs_queue_return(wfs_queues *queues, wfs_queue *queue)
{
    /* A spare one would outlive the side context. */
    if (queue->context != queues->gpu->primary) {
        free_queue(queue);
        return;
    }
    WFS_LOCK(&queues->lock);
    queue->next = queues->spare;
    queues->spare = queue;
}

void wfs_queues_clear(wfs_queues *queues)
{
    for (wfs_queue *queue; (queue = take_spare(queues));)
        free_queue(queue);
}

CUstream wfs_queue_stream(const wfs_queue *queue)
{
    return queue->streams[queue->current];
}

void wfs_queue_next_stream(wfs_queue *queue)
{
    queue->current = (queue->current + 1) % queue->stream_count;
}

int wfs_queue_issue(wfs_queue *queue, wfs_batch batch, wfs_error *error)
{
    CUstream stream = wfs_queue_stream(queue);
    size_t place = queue->issued++ % WFS_QUEUE_DEPTH;
    queue->batches[place] = batch;
    queue->backlog += batch.length;
    WFS_CUDA_TRY(queue->cu, "copying", EventRecord(queue->events[place], stream));
    return 0;
}

int wfs_queue_poll(const wfs_queue *queue, wfs_error *error)
{
    if (!wfs_queue_depth(queue))
        return 0;
    CUresult result = queue->cu->EventQuery(queue->events[queue->retired % WFS_QUEUE_DEPTH]);
    if (result == CUDA_ERROR_NOT_READY)
        return 0;
    WFS_TRY(wfs_cuda_check(queue->cu, result, "copying", error));
    return 1;
}

bool wfs_queue_is_idle(const wfs_queue *queue)
{
    return !wfs_queue_depth(queue) ||
           queue->cu->EventQuery(queue->events[(queue->issued - 1) % WFS_QUEUE_DEPTH]) ==
               CUDA_SUCCESS;
}

int wfs_queue_wait(const wfs_queue *queue, wfs_error *error)
{
    CUresult first = CUDA_SUCCESS;
    for (size_t i = 0; i < queue->stream_count; i++) {
        CUresult result = queue->cu->StreamSynchronize(queue->streams[i]);
        first = first ? first : result;
    }
    return wfs_cuda_check(queue->cu, first, "copying", error);
}

uint64_t wfs_queue_first(const wfs_queue *queue)
{
    uint64_t first = UINT64_MAX;
    for (uint64_t i = queue->retired; i < queue->issued; i++)
        first = wfs_min(first, queue->batches[i % WFS_QUEUE_DEPTH].start);
    return first;
}

wfs_batch wfs_queue_retire(wfs_queue *queue)
{
    wfs_batch batch = queue->batches[queue->retired++ % WFS_QUEUE_DEPTH];
    queue->backlog -= batch.length;
    return batch;
}

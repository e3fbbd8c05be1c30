/* Batches of copies in flight to a GPU. */
#include "backend/cuda/backend.h"
#include "base/size.h"

/* With two, the next copy is set up while one runs. */
#define DEFAULT_STREAMS 2

int wfs_queue_open(wfs_queue *queue, const wfs_gpu *gpu, unsigned event_flags, wfs_error *error)
{
    uint64_t tuned = gpu->settings.tuning.streams;
    *queue = (wfs_queue){.cu = gpu->cu};
    for (; queue->stream_count < wfs_min(tuned ? tuned : DEFAULT_STREAMS, WFS_MAX_STREAMS);
         queue->stream_count++)
        WFS_CUDA_TRY(gpu->cu, "making a stream",
                     StreamCreate(&queue->streams[queue->stream_count], CU_STREAM_NON_BLOCKING));
    for (size_t i = 0; i < WFS_QUEUE_DEPTH; i++)
        WFS_CUDA_TRY(gpu->cu, "making an event",
                     EventCreate(&queue->events[i], event_flags | CU_EVENT_DISABLE_TIMING));
    return 0;
}

void wfs_queue_clear(wfs_queue *queue)
{
    for (size_t i = 0; i < WFS_QUEUE_DEPTH && queue->events[i]; i++)
        queue->cu->EventDestroy(queue->events[i]);
    for (size_t i = 0; i < queue->stream_count; i++)
        queue->cu->StreamDestroy(queue->streams[i]);
    *queue = (wfs_queue){0};
}

CUstream wfs_queue_stream(const wfs_queue *queue)
{
    return queue->streams[queue->issued % queue->stream_count];
}

int wfs_queue_issue(wfs_queue *queue, wfs_error *error)
{
    WFS_CUDA_TRY(
        queue->cu, "copying",
        EventRecord(queue->events[queue->issued % WFS_QUEUE_DEPTH], wfs_queue_stream(queue)));
    queue->issued++;
    return 0;
}

int wfs_queue_retire(wfs_queue *queue, bool wait, wfs_error *error)
{
    CUevent oldest = queue->events[queue->retired % WFS_QUEUE_DEPTH];
    CUresult result = wait ? queue->cu->EventSynchronize(oldest) : queue->cu->EventQuery(oldest);
    if (result == CUDA_ERROR_NOT_READY)
        return 0;
    WFS_TRY(wfs_cuda_check(queue->cu, result, "copying", error));
    queue->retired++;
    return 1;
}

int wfs_queue_drain(wfs_queue *queue, wfs_error *error)
{
    CUresult first = CUDA_SUCCESS;
    for (size_t i = 0; i < queue->stream_count; i++) {
        CUresult result = queue->cu->StreamSynchronize(queue->streams[i]);
        first = first ? first : result;
    }
    queue->issued = queue->retired = 0;
    return wfs_cuda_check(queue->cu, first, "copying", error);
}

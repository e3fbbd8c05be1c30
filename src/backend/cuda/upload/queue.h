/* Batches of copies in flight to a GPU: their streams, and an event after each. */
#pragma once

#include "backend/cuda/driver/device.h"

#define WFS_MAX_STREAMS 4
#define WFS_QUEUE_DEPTH 32

typedef struct wfs_batch {
    uint64_t start; /* in the layout */
    uint64_t length;
    uint64_t slots;      /* of the ring, which are free once it has arrived */
    struct wfs_pin *pin; /* or the pages that it reads */
} wfs_batch;

/* One copy's, while that has taken it. */
typedef struct wfs_queue {
    struct wfs_queue *next;
    const wfs_cuda *cu;
    CUcontext context;
    CUstream streams[WFS_MAX_STREAMS];
    size_t stream_count;
    size_t current; /* of the streams */
    CUevent events[WFS_QUEUE_DEPTH];
    wfs_batch batches[WFS_QUEUE_DEPTH];
    uint64_t issued;
    uint64_t retired;
    uint64_t backlog; /* the bytes in flight */
} wfs_queue;

/* An engine's queues for one GPU. */
typedef struct wfs_queues {
    const wfs_gpu *gpu;
    pthread_mutex_t lock; /* guards the spare ones */
    wfs_queue *spare;
} wfs_queues;

/* One of CONTEXT: the primary one, or the side context. */
int wfs_queue_take(wfs_queues *queues, CUcontext context, wfs_queue **queue, wfs_error *error);
/* Nothing is in flight. */
void wfs_queue_return(wfs_queues *queues, wfs_queue *queue);
void wfs_queues_clear(wfs_queues *queues);

static inline uint64_t wfs_queue_depth(const wfs_queue *queue)
{
    return queue->issued - queue->retired;
}

/* The stream of the batch being put together. */
CUstream wfs_queue_stream(const wfs_queue *queue);
/* Moves on to the next stream, on which a short copy is set up while the one before it runs. Beside
 * long ones it would share the link with them instead, and free its slots late. */
void wfs_queue_next_stream(wfs_queue *queue);
/* Ends that batch, which is in flight even after a failure. The queue is not full. */
int wfs_queue_issue(wfs_queue *queue, wfs_batch batch, wfs_error *error);
/* 1 if there is a batch in flight and the oldest has arrived, else 0. */
int wfs_queue_poll(const wfs_queue *queue, wfs_error *error);
/* Whether the newest has, so that the link has nothing to do. */
bool wfs_queue_is_idle(const wfs_queue *queue);
/* Waits until every batch has arrived, on every stream even if one fails. */
int wfs_queue_wait(const wfs_queue *queue, wfs_error *error);
/* The least start of those in flight, or UINT64_MAX. */
uint64_t wfs_queue_first(const wfs_queue *queue);
/* Takes the oldest batch, which has arrived, off the queue. */
wfs_batch wfs_queue_retire(wfs_queue *queue);

/* The mapped path: cached pages go to the GPU with no copy by the processor.
 *
 * Copies are asynchronous, so each chunk is made ready while the ones before it travel. Whatever
 * cannot go this way is gathered, and sent by the staged path. */
#include "backend/cuda/copy_kernel.h"
#include "backend/cuda/pins.h"
#include "base/clock.h"
#include "base/size.h"

/* A call for each of many small pieces is slower than staging them together. */
#define MIN_PIECE (256 * WFS_KIB)
/* Enough gathered bytes to keep the staged path's readers busy for a while. */
#define LEFTOVER_BATCH (256 * WFS_MIB)

extern const unsigned char wfs_copy_kernel_image[];

typedef struct mapping {
    wfs_gpu *gpu;
    wfs_transfer *transfer;
    wfs_queue queue;
    wfs_pin **pins; /* for each source of the layout, or NULL */
    wfs_transfer leftover;
    wfs_traffic traffic;
} mapping;

static void mapping_clear(mapping *m)
{
    if (m->queue.cu)
        wfs_queue_drain(&m->queue, NULL);
    wfs_queue_clear(&m->queue);
    for (size_t i = 0; m->pins && i < m->transfer->layout.source_count; i++)
        if (m->pins[i])
            wfs_pin_return(m->gpu, m->pins[i]);
    free(m->pins);
    wfs_transfer_clear(&m->leftover);
}

static bool needs_kernel(const wfs_gpu *gpu)
{
    return gpu->host_tables || gpu->settings.tuning.kernel;
}

/* False with a driver that is older than the toolkit, which cannot compile the kernel's PTX. */
static bool load_kernel(wfs_gpu *gpu)
{
    WFS_LOCK(&gpu->lock);
    if (!gpu->has_tried_kernel &&
        (gpu->cu->ModuleLoadData(&gpu->module, wfs_copy_kernel_image) != CUDA_SUCCESS ||
         gpu->cu->ModuleGetFunction(&gpu->kernel, gpu->module, WFS_KERNEL_NAME) != CUDA_SUCCESS))
        gpu->kernel = NULL;
    gpu->has_tried_kernel = true;
    return gpu->kernel != NULL;
}

static int launch(mapping *m, CUdeviceptr to, char *from, unsigned long long length,
                  wfs_error *error)
{
    const wfs_cuda *cu = m->gpu->cu;
    CUdeviceptr visible = (uintptr_t)from;
    if (!m->gpu->host_tables)
        WFS_CUDA_TRY(cu, "addressing a mapping", MemHostGetDevicePointer(&visible, from, 0));
    void *arguments[] = {&to, &visible, &length};
    unsigned blocks = (unsigned)wfs_min(wfs_divide_up(length, WFS_KERNEL_WORD * WFS_KERNEL_THREADS),
                                        WFS_KERNEL_BLOCKS);
    WFS_CUDA_TRY(cu, "launching the copy kernel",
                 LaunchKernel(m->gpu->kernel, blocks, 1, 1, WFS_KERNEL_THREADS, 1, 1, 0,
                              wfs_queue_stream(&m->queue), arguments, NULL));
    m->traffic.kernel += length;
    return 0;
}

/* Copy engines are preferred where they can read the pages: kernels of two processes take turns. */
static int send(mapping *m, uint64_t to, char *from, uint64_t length, wfs_error *error)
{
    wfs_queue *queue = &m->queue;
    if (queue->issued - queue->retired == WFS_QUEUE_DEPTH)
        WFS_TRY(wfs_queue_retire(queue, true, error));
    if (needs_kernel(m->gpu))
        WFS_TRY(launch(m, to, from, length, error));
    else
        WFS_CUDA_TRY(queue->cu, "copying",
                     MemcpyHtoDAsync(to, from, length, wfs_queue_stream(queue)));
    m->traffic.mapped += length;
    return wfs_queue_issue(queue, error);
}

/* Sends the start of LENGTH bytes at FROM in RANGE's source, and shortens LENGTH to what it dealt
 * with. Returns 1 if those have to be staged instead. */
static int try_mapped(mapping *m, const wfs_range *range, uint64_t from, uint64_t to,
                      uint64_t *length, wfs_error *error)
{
    wfs_source *source = m->transfer->layout.sources[range->source];
    wfs_pin *pin = m->pins[range->source];
    uint64_t chunk = wfs_pin_chunk_size(m->gpu, wfs_source_size(source));
    if (!pin)
        return 1;
    *length = wfs_min(*length, chunk - from % chunk);
    WFS_TRY(wfs_source_hold(source, error));
    char *bytes = wfs_pin_prepare(m->gpu, pin, source, from);
    wfs_source_release(source);
    return bytes ? send(m, to, bytes, *length, error) : 1;
}

/* Deals with the next piece from AT, and moves AT past it. */
static int step(mapping *m, uint64_t *at, wfs_error *error)
{
    const wfs_layout *layout = &m->transfer->layout;
    const wfs_target *target = &m->transfer->targets[wfs_transfer_seek(m->transfer, *at)];
    size_t index = wfs_layout_seek(layout, *at);
    uint64_t next = index < layout->range_count ? layout->ranges[index].offset : layout->length;
    uint64_t to = target->address + (*at - target->offset);
    uint64_t length = target->offset + target->length - *at;
    wfs_layout *rest = &m->leftover.layout;
    if (next > *at) {
        length = wfs_min(length, next - *at);
        rest->length += length;
    } else {
        const wfs_range *range = &layout->ranges[index];
        uint64_t from = range->from + (*at - range->offset);
        bool plain = range->decoder == WFS_PLAIN;
        length = wfs_min(length, range->offset + range->length - *at);
        int result = plain && wfs_min(range->length, target->length) >= MIN_PIECE
                         ? try_mapped(m, range, from, to, &length, error)
                         : 1;
        WFS_TRY(result);
        if (result)
            WFS_TRY(wfs_layout_add(rest, rest->length, layout->sources[range->source],
                                   plain ? NULL : &layout->decoders[range->decoder], from, length,
                                   error));
    }
    *at += length;
    return wfs_transfer_add_target(&m->leftover, target->buffer, to, error);
}

static int send_leftover(mapping *m, wfs_error *error)
{
    /* With `pin`, what is read now should be in the page cache for the next copy. */
    const wfs_settings *settings = &m->gpu->settings;
    wfs_io io = settings->pin && settings->io == WFS_IO_AUTO ? WFS_IO_BUFFERED : settings->io;
    WFS_TRY(wfs_copy_staged(m->gpu, &m->leftover, io, NULL, error));
    wfs_traffic_add(&m->traffic, &m->leftover.traffic);
    wfs_transfer_clear(&m->leftover);
    return 0;
}

/* All are taken before any is filled, so that a checkpoint over the limit does not push out its
 * own later shards. */
static int take_pins(mapping *m, wfs_error *error)
{
    const wfs_layout *layout = &m->transfer->layout;
    m->pins = calloc(layout->source_count + 1, sizeof(wfs_pin *));
    if (!m->pins)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < layout->source_count; i++) {
        if (wfs_source_size(layout->sources[i]) < MIN_PIECE)
            continue;
        int fd = wfs_source_hold(layout->sources[i], error);
        WFS_TRY(fd);
        m->pins[i] = wfs_pin_take(m->gpu, layout->sources[i], fd);
        wfs_source_release(layout->sources[i]);
    }
    return 0;
}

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

int wfs_copy_mapped(wfs_gpu *gpu, wfs_transfer *transfer, const wfs_progress_hook *progress,
                    wfs_error *error)
{
    if (needs_kernel(gpu) && !load_kernel(gpu))
        return wfs_copy_staged(gpu, transfer, gpu->settings.io, progress, error);
    WFS_AUTO(mapping) m = {gpu, transfer};
    WFS_TRY(take_pins(&m, error));
    WFS_TRY(wfs_queue_open(&m.queue, gpu, CU_EVENT_BLOCKING_SYNC, error));
    uint64_t at = transfer->done;
    uint64_t total = transfer->layout.length;
    for (double deadline = wfs_now() + WFS_PROGRESS_PERIOD; at < total;) {
        WFS_TRY(step(&m, &at, error));
        if (m.leftover.layout.length >= LEFTOVER_BATCH)
            WFS_TRY(send_leftover(&m, error));
        if (wfs_now() < deadline)
            continue;
        if (wfs_progress_stops(progress, at, total))
            break;
        deadline = wfs_now() + WFS_PROGRESS_PERIOD;
    }
    WFS_TRY(send_leftover(&m, error));
    WFS_TRY(wfs_queue_drain(&m.queue, error));
    WFS_TRY(verify_sources(&transfer->layout, error));
    wfs_traffic_add(&transfer->traffic, &m.traffic);
    transfer->done = at;
    return at < total ? wfs_fail_stopped(error) : 0;
}

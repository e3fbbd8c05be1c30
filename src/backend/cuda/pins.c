#include "backend/cuda/pins.h"

#include <sys/mman.h>

#include "backend/cuda/copy_kernel.h"
#include "os/pages.h"

#define MIN_KEPT_CHUNKS 32
#define MAX_KEPT_CHUNK (128 * WFS_MIB)

struct wfs_pin {
    wfs_pin *next; /* most recently used first */
    wfs_stamp stamp;
    char *bytes;
    size_t users;
    pthread_mutex_t lock; /* guards the rest */
    bool refused;
    bool ready[];
};

/* One copy cannot span two registrations, and each costs the link a pause. Small chunks start a
 * copy sooner, which matters less once the registration is kept. */
uint64_t wfs_pin_chunk_size(const wfs_gpu *gpu, uint64_t file_size)
{
    if (gpu->settings.tuning.mapped_chunk)
        return gpu->settings.tuning.mapped_chunk;
    if (!gpu->settings.pin || gpu->host_tables)
        return WFS_MAPPED_CHUNK;
    uint64_t share = wfs_min(file_size / MIN_KEPT_CHUNKS, MAX_KEPT_CHUNK);
    return wfs_max(share - share % WFS_MAPPED_CHUNK, WFS_MAPPED_CHUNK);
}

static uint64_t chunk_length(const wfs_gpu *gpu, const wfs_pin *pin, uint64_t start)
{
    return wfs_mapping_size(
        wfs_min(wfs_pin_chunk_size(gpu, pin->stamp.size), pin->stamp.size - start));
}

static _Atomic uint64_t *counter(const wfs_gpu *gpu)
{
    return &gpu->account.host_budget->mapped[gpu->account.index];
}

static void drop(wfs_gpu *gpu, wfs_pin **link)
{
    wfs_pin *pin = *link;
    uint64_t chunk = wfs_pin_chunk_size(gpu, pin->stamp.size);
    *link = pin->next;
    for (uint64_t start = 0; start < pin->stamp.size && !gpu->host_tables; start += chunk) {
        if (pin->ready[start / chunk]) {
            gpu->cu->MemHostUnregister(pin->bytes + start);
            *counter(gpu) -= chunk_length(gpu, pin, start);
        }
    }
    munmap(pin->bytes, pin->stamp.size);
    pthread_mutex_destroy(&pin->lock);
    free(pin);
}

static bool drop_oldest(wfs_gpu *gpu)
{
    WFS_LOCK(&gpu->pins_lock);
    wfs_pin **oldest = NULL;
    for (wfs_pin **link = &gpu->pins; *link; link = &(*link)->next)
        if ((*link)->users == 0)
            oldest = link;
    if (oldest)
        drop(gpu, oldest);
    return oldest != NULL;
}

void wfs_pins_drop(wfs_gpu *gpu)
{
    while (drop_oldest(gpu))
        ;
}

/* MAP_SHARED, since the driver would copy every page of a private mapping to register it. */
static wfs_pin *map(const wfs_gpu *gpu, const wfs_stamp *stamp, int fd)
{
    uint64_t chunks = wfs_divide_up(stamp->size, wfs_pin_chunk_size(gpu, stamp->size));
    wfs_pin *pin = calloc(1, sizeof(*pin) + chunks);
    void *bytes = pin ? mmap(NULL, stamp->size, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (bytes == MAP_FAILED) {
        free(pin);
        return NULL;
    }
    pin->stamp = *stamp;
    pin->bytes = bytes;
    pthread_mutex_init(&pin->lock, NULL);
    return pin;
}

static wfs_pin **find(wfs_gpu *gpu, const wfs_stamp *stamp)
{
    wfs_pin **link = &gpu->pins;
    while (*link && !wfs_stamp_equal(&(*link)->stamp, stamp))
        link = &(*link)->next;
    return link;
}

/* FRESH, unless NULL, becomes the file's mapping if there is none. */
static wfs_pin *use(wfs_gpu *gpu, const wfs_stamp *stamp, wfs_pin *fresh)
{
    WFS_LOCK(&gpu->pins_lock);
    wfs_pin **link = find(gpu, stamp);
    wfs_pin *pin = *link ? *link : fresh;
    if (!pin)
        return NULL;
    *link = pin->next;
    pin->next = gpu->pins;
    gpu->pins = pin;
    pin->users++;
    return pin;
}

/* Mapping a file can stall, so no lock is held for that. */
wfs_pin *wfs_pin_take(wfs_gpu *gpu, wfs_source *source, int fd)
{
    const wfs_stamp *stamp = wfs_source_stamp(source);
    wfs_pin *pin = use(gpu, stamp, NULL);
    wfs_pin *fresh = pin ? NULL : map(gpu, stamp, fd);
    if (fresh && (pin = use(gpu, stamp, fresh)) != fresh)
        drop(gpu, &fresh);
    return pin;
}

void wfs_pin_return(wfs_gpu *gpu, wfs_pin *pin)
{
    WFS_LOCK(&gpu->pins_lock);
    if (--pin->users == 0 && (!gpu->settings.pin || gpu->host_tables))
        drop(gpu, find(gpu, &pin->stamp));
}

static bool make_ready(wfs_gpu *gpu, wfs_pin *pin, uint64_t start)
{
    uint64_t length = chunk_length(gpu, pin, start);
    /* One call fills the chunk's page tables, where pinning or a kernel would fault page by page.
     * EINVAL only means a kernel from before 5.14. */
    if (madvise(pin->bytes + start, length, MADV_POPULATE_READ) < 0 && errno != EINVAL)
        return false;
    if (gpu->host_tables)
        return true;
    while (!wfs_host_budget_take(gpu->account.host_budget, counter(gpu), length))
        if (!drop_oldest(gpu))
            return false;
    pin->refused = gpu->cu->MemHostRegister(pin->bytes + start, length,
                                            CU_MEMHOSTREGISTER_READ_ONLY |
                                                CU_MEMHOSTREGISTER_DEVICEMAP) != CUDA_SUCCESS;
    if (pin->refused)
        *counter(gpu) -= length;
    return !pin->refused;
}

char *wfs_pin_prepare(wfs_gpu *gpu, wfs_pin *pin, wfs_source *source, uint64_t offset)
{
    uint64_t chunk = wfs_pin_chunk_size(gpu, pin->stamp.size);
    uint64_t start = offset - offset % chunk;
    bool *ready = &pin->ready[offset / chunk];
    WFS_LOCK(&pin->lock);
    if (!*ready && !pin->refused &&
        wfs_source_is_cached(source, start, wfs_min(chunk, pin->stamp.size - start)))
        *ready = make_ready(gpu, pin, start);
    return *ready ? pin->bytes + offset : NULL;
}

#include "fs/kernel/buffer.h"

#include "os/pages.h"

/* A smaller read gains nothing, and a mount that sees only those should not keep huge pages. */
#define MIN_KEPT (128 * WFS_KIB)

static wfs_buffer *take_kept(wfs_buffer_pool *pool)
{
    for (wfs_buffer *buffer = pool->each; buffer < pool->each + WFS_KEPT_BUFFERS; buffer++) {
        if (atomic_exchange(&buffer->is_taken, true))
            continue;
        buffer->is_kept = true;
        if (buffer->bytes || (buffer->bytes = wfs_pages_new(WFS_HUGE_PAGE)))
            return buffer;
        buffer->is_taken = false;
    }
    return NULL;
}

wfs_buffer *wfs_buffer_take(wfs_buffer_pool *pool, size_t size)
{
    wfs_buffer *buffer = size >= MIN_KEPT && size <= WFS_HUGE_PAGE ? take_kept(pool) : NULL;
    if (!buffer && (buffer = malloc(sizeof(*buffer) + size)))
        *buffer = (wfs_buffer){.bytes = (char *)(buffer + 1)};
    return buffer;
}

void wfs_buffer_give_back(wfs_buffer *buffer)
{
    if (buffer->is_kept) {
        buffer->is_taken = false;
        return;
    }
    wfs_reading_clear(&buffer->reading);
    free(buffer);
}

void wfs_buffer_pool_clear(wfs_buffer_pool *pool)
{
    for (wfs_buffer *buffer = pool->each; buffer < pool->each + WFS_KEPT_BUFFERS; buffer++) {
        wfs_pages_free(buffer->bytes, WFS_HUGE_PAGE);
        wfs_reading_clear(&buffer->reading);
    }
}

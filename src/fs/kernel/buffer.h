/* The buffers that replies to reads pass through.
 *
 * A few are kept, since they are warm in the processor's cache, lie on huge pages, and spare a
 * direct read the making of its aligned buffer. A read that finds none free makes its own. */
#pragma once

#include "layout/layout.h"

/* As many as one sequential reader has in flight. */
#define WFS_KEPT_BUFFERS 8

typedef struct wfs_buffer {
    char *bytes;
    wfs_reading reading;
    bool is_kept;
    atomic_bool is_taken;
} wfs_buffer;

/* Zero is ready for use. */
typedef struct wfs_buffer_pool {
    wfs_buffer each[WFS_KEPT_BUFFERS];
} wfs_buffer_pool;

/* Room for SIZE bytes; NULL when memory runs out. */
wfs_buffer *wfs_buffer_take(wfs_buffer_pool *pool, size_t size);
void wfs_buffer_give_back(wfs_buffer *buffer);
WFS_DEFINE_AUTOPTR(wfs_buffer, wfs_buffer_give_back)

void wfs_buffer_pool_clear(wfs_buffer_pool *pool);

#include "format/io/stream.h"

#include <string.h>

void wfs_stream_clear(wfs_stream *stream)
{
    free(stream->windows[0].bytes);
    free(stream->windows[1].bytes);
}

static bool holds(const wfs_window *window, uint64_t at, size_t length)
{
    return window->length && at >= window->start &&
           wfs_within(at - window->start, length, window->length);
}

static int move_window(wfs_stream *stream, size_t length, wfs_error *error)
{
    wfs_window *window = &stream->windows[0];
    wfs_window older = stream->windows[1];
    stream->windows[1] = *window;
    *window = older;
    if (holds(window, stream->at, length))
        return 0;
    if (!window->bytes && !(window->bytes = malloc(stream->window_size)))
        return wfs_fail_memory(error);
    size_t wanted = wfs_max(wfs_min(stream->window_size, wfs_stream_left(stream)), length);
    window->length = 0;
    WFS_TRY(wfs_source_read(stream->source, stream->at, window->bytes, wanted, error));
    window->start = stream->at;
    window->length = wanted;
    return 0;
}

int wfs_stream_read(wfs_stream *stream, void *to, size_t length, wfs_error *error)
{
    const wfs_window *window = &stream->windows[0];
    if (length > stream->window_size) {
        WFS_TRY(wfs_source_read(stream->source, stream->at, to, length, error));
    } else if (length) {
        if (!holds(window, stream->at, length))
            WFS_TRY(move_window(stream, length, error));
        memcpy(to, window->bytes + (stream->at - window->start), length);
    }
    stream->at += length;
    return 0;
}

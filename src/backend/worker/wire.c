#include "backend/worker/wire.h"

#include <string.h>

#include "os/socket.h"

typedef struct outline {
    uint64_t length;
    uint64_t done;
    uint64_t range_count;
    uint64_t decoder_count;
    uint64_t target_count;
    uint64_t source_count;
} outline;

typedef struct source_header {
    wfs_stamp stamp;
    uint64_t path_size;
} source_header;

static int checked(int result, wfs_error *error)
{
    if (result < 0)
        return wfs_fail(error, -result, "cannot pass the request to the GPU's worker: %s",
                        strerror(-result));
    return 0;
}

static int send_array(int socket, const void *items, size_t size, wfs_error *error)
{
    return checked(wfs_packet_send(socket, items, size, -1), error);
}

static int send_source(int socket, wfs_source *source, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    source_header header = {*wfs_source_stamp(source), strlen(path) + 1};
    int fd = wfs_source_hold(source, error);
    WFS_TRY(fd);
    int result = wfs_packet_send(socket, &header, sizeof(header), fd);
    wfs_source_release(source);
    WFS_TRY(checked(result, error));
    return send_array(socket, path, header.path_size, error);
}

int wfs_wire_send(int socket, const wfs_transfer *transfer, wfs_error *error)
{
    const wfs_layout *layout = &transfer->layout;
    outline o = {layout->length,        transfer->done,         layout->range_count,
                 layout->decoder_count, transfer->target_count, layout->source_count};
    WFS_TRY(send_array(socket, &o, sizeof(o), error));
    WFS_TRY(send_array(socket, layout->ranges, o.range_count * sizeof(wfs_range), error));
    WFS_TRY(send_array(socket, layout->decoders, o.decoder_count * sizeof(wfs_decoder), error));
    WFS_TRY(send_array(socket, transfer->targets, o.target_count * sizeof(wfs_target), error));
    for (size_t i = 0; i < layout->source_count; i++)
        WFS_TRY(send_source(socket, layout->sources[i], error));
    return 0;
}

static int receive_array(int socket, void *array, size_t count, size_t item_size, wfs_error *error)
{
    void *items = calloc(count + 1, item_size);
    if (!items)
        return wfs_fail_memory(error);
    *(void **)array = items;
    return checked(wfs_packet_receive(socket, items, count * item_size, NULL), error);
}

static int receive_source(int socket, wfs_source **source, wfs_error *error)
{
    source_header header;
    WFS_AUTOCLOSE int fd = -1;
    WFS_AUTOFREE char *path = NULL;
    WFS_TRY(checked(wfs_packet_receive(socket, &header, sizeof(header), &fd), error));
    WFS_TRY(receive_array(socket, &path, header.path_size, 1, error));
    *source = wfs_source_adopt(path, &header.stamp, wfs_steal_fd(&fd));
    return *source ? 0 : wfs_fail_memory(error);
}

int wfs_wire_receive(int socket, wfs_transfer *transfer, wfs_error *error)
{
    wfs_layout *layout = &transfer->layout;
    outline o;
    WFS_TRY(checked(wfs_packet_receive(socket, &o, sizeof(o), NULL), error));
    WFS_TRY(receive_array(socket, &layout->ranges, o.range_count, sizeof(wfs_range), error));
    WFS_TRY(receive_array(socket, &layout->decoders, o.decoder_count, sizeof(wfs_decoder), error));
    WFS_TRY(receive_array(socket, &transfer->targets, o.target_count, sizeof(wfs_target), error));
    layout->sources = calloc(o.source_count + 1, sizeof(wfs_source *));
    if (!layout->sources)
        return wfs_fail_memory(error);
    for (; layout->source_count < o.source_count; layout->source_count++)
        WFS_TRY(receive_source(socket, &layout->sources[layout->source_count], error));
    layout->length = o.length;
    layout->range_count = o.range_count;
    layout->decoder_count = o.decoder_count;
    transfer->target_count = o.target_count;
    transfer->done = o.done;
    return 0;
}

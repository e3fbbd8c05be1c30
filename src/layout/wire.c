#include "layout/wire.h"

#include <assert.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>

#include "base/size.h"
#include "os/socket.h"

#define PACKET (32 * WFS_KIB)
/* Of each kind: twice the tensors that a checkpoint may have. */
#define MAX_ITEMS 4000000

static int checked(int result, wfs_error *error)
{
    if (result == -ECONNRESET)
        result = -EPIPE;
    return result < 0
               ? wfs_fail(error, -result, "a request cannot be passed on: %s", strerror(-result))
               : 0;
}

int wfs_wire_put(int socket, const void *items, size_t count, size_t item_size, wfs_error *error)
{
    for (size_t at = 0, size = count * item_size; at < size; at += PACKET)
        WFS_TRY(checked(
            wfs_packet_send(socket, (const char *)items + at, wfs_min(size - at, PACKET), -1),
            error));
    return 0;
}

int wfs_wire_get(int socket, void *array, uint64_t count, size_t item_size, wfs_error *error)
{
    if (count > MAX_ITEMS)
        return wfs_fail(error, E2BIG, "a request has at most %d parts of a kind, not %ju",
                        MAX_ITEMS, (uintmax_t)count);
    size_t size = count * item_size;
    for (size_t at = 0, room = PACKET;; room *= 2) {
        char *items = realloc(*(void **)array, wfs_min(size, room) + 1);
        if (!items)
            return wfs_fail_memory(error);
        *(void **)array = items;
        memset(items + at, 0, wfs_min(size, room) + 1 - at);
        for (size_t n; (n = wfs_min(wfs_min(size, room) - at, PACKET)); at += n)
            WFS_TRY(checked(wfs_packet_receive(socket, items + at, n, NULL), error));
        if (at == size)
            return 0;
    }
}

/* The other process gets a descriptor whatever the source is, so it needs no credentials. */
static int send_held_source(int socket, wfs_source *source, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    wfs_wire_source header = {.path_length = strlen(path)};
    int fd = wfs_source_fetch(source, error);
    WFS_TRY(fd);
    WFS_TRY(wfs_source_present_stamp(source, &header.stamp, error));
    WFS_TRY(checked(wfs_packet_send(socket, &header, sizeof(header), fd), error));
    return wfs_wire_put(socket, path, header.path_length, 1, error);
}

static int send_source(int socket, wfs_source *source, wfs_error *error)
{
    WFS_TRY(wfs_source_hold(source, error));
    int result = send_held_source(socket, source, error);
    wfs_source_release(source);
    return result;
}

int wfs_layout_send(int socket, const wfs_layout *layout, wfs_error *error)
{
    wfs_wire_outline o = {layout->length, layout->source_count, layout->decoder_count,
                          layout->range_count, layout->operand_count};
    WFS_TRY(wfs_wire_put(socket, &o, 1, sizeof(o), error));
    for (size_t i = 0; i < layout->source_count; i++)
        WFS_TRY(send_source(socket, layout->sources[i], error));
    WFS_TRY(wfs_wire_put(socket, layout->operands, o.operand_count, sizeof(wfs_operand), error));
    WFS_TRY(wfs_wire_put(socket, layout->decoders, o.decoder_count, sizeof(wfs_decoder), error));
    return wfs_wire_put(socket, layout->ranges, o.range_count, sizeof(wfs_range), error);
}

/* An O_PATH descriptor has a status, and can be opened again, but proves no right to read. */
static bool is_readable_file(int fd)
{
    struct stat status;
    int flags = fcntl(fd, F_GETFL);
    return flags >= 0 && !(flags & O_PATH) &&
           ((flags & O_ACCMODE) == O_RDONLY || (flags & O_ACCMODE) == O_RDWR) &&
           fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

static int receive_source(int socket, wfs_layout *into, wfs_error *error)
{
    wfs_wire_source header;
    WFS_AUTOCLOSE int fd = -1;
    WFS_AUTOFREE char *path = NULL;
    WFS_TRY(checked(wfs_packet_receive(socket, &header, sizeof(header), &fd), error));
    if (header.path_length > PATH_MAX + NAME_MAX)
        return wfs_fail(error, ENAMETOOLONG, "the path of a source is too long");
    WFS_TRY(wfs_wire_get(socket, &path, header.path_length, 1, error));
    if (!is_readable_file(fd))
        return wfs_fail(error, EBADF, "%s: it came without a descriptor that reads a regular file",
                        path);
    WFS_AUTOPTR(wfs_source) source = wfs_source_adopt(path, &header.stamp, wfs_steal_fd(&fd));
    if (!source)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_source_verify(source, error));
    return WFS_APPEND(into->sources, into->source_count, WFS_STEAL(source))
               ? 0
               : wfs_fail_memory(error);
}

static int add_range(wfs_layout *layout, const wfs_layout *sent, const wfs_range *range,
                     wfs_error *error)
{
    bool is_plain = range->decoder == WFS_PLAIN;
    if (range->source >= sent->source_count || (!is_plain && range->decoder >= sent->decoder_count))
        return wfs_fail(error, EINVAL,
                        "the range at %ju names a source or a decoder that was not sent",
                        (uintmax_t)range->offset);
    wfs_source *source = sent->sources[range->source];
    const wfs_decoder *decoder = is_plain ? NULL : &sent->decoders[range->decoder];
    wfs_inputs inputs = {sent->sources, sent->source_count, layout->operands,
                         layout->operand_count};
    if (decoder &&
        !wfs_decoder_is_sound(decoder, &inputs, range->source, range->from, range->length))
        return wfs_fail(error, EINVAL, "%s: the range at %ju cannot be decoded from it",
                        wfs_source_path(source), (uintmax_t)range->offset);
    return wfs_layout_add(layout, range->offset, source, decoder, range->from, range->length,
                          error);
}

/* Gives the operands the numbers that their sources have in LAYOUT. */
static int receive_operands(int socket, wfs_layout *layout, const wfs_layout *sent, uint64_t count,
                            wfs_error *error)
{
    WFS_TRY(wfs_wire_get(socket, &layout->operands, count, sizeof(wfs_operand), error));
    layout->operand_count = count;
    wfs_inputs inputs = {sent->sources, sent->source_count, layout->operands, count};
    if (!wfs_operands_are_sound(&inputs))
        return wfs_fail(error, EINVAL, "an operand cannot be decoded from its source");
    for (size_t i = 0; i < count; i++) {
        uint32_t number;
        assert(sent->sources);
        if (!wfs_layout_list_source(layout, sent->sources[layout->operands[i].source], &number))
            return wfs_fail_memory(error);
        layout->operands[i].source = number;
    }
    return 0;
}

int wfs_layout_receive(int socket, wfs_layout *layout, wfs_error *error)
{
    wfs_wire_outline o;
    WFS_AUTO(wfs_layout) sent = {0};
    WFS_TRY(checked(wfs_packet_receive(socket, &o, sizeof(o), NULL), error));
    while (sent.source_count < o.source_count)
        WFS_TRY(receive_source(socket, &sent, error));
    WFS_TRY(receive_operands(socket, layout, &sent, o.operand_count, error));
    WFS_TRY(wfs_wire_get(socket, &sent.decoders, o.decoder_count, sizeof(wfs_decoder), error));
    WFS_TRY(wfs_wire_get(socket, &sent.ranges, o.range_count, sizeof(wfs_range), error));
    sent.decoder_count = o.decoder_count;
    for (size_t i = 0; i < o.range_count; i++)
        WFS_TRY(add_range(layout, &sent, &sent.ranges[i], error));
    if (o.length < layout->length || o.length > INT64_MAX)
        return wfs_fail(error, EINVAL, "the layout's length, %ju, does not fit its ranges",
                        (uintmax_t)o.length);
    layout->length = o.length;
    return 0;
}

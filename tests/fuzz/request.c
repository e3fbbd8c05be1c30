/* Sends the input to a service as a request whose one source is a real file, and checks the copy.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "fuzz.h"
#include "layout/wire.h"
#include "os/socket.h"
#include "service/server/service.h"

#define FILE_SIZE 4096
#define MAX_PARTS 4

/* Every number is one byte of the input, so that most are small enough to be nearly right. */
typedef struct input {
    const uint8_t *data;
    size_t left;
} input;

static uint64_t next(input *in)
{
    static const uint64_t edges[] = {FILE_SIZE - 1, FILE_SIZE, FILE_SIZE + 1, UINT32_MAX,
                                     1ULL << 32,    INT64_MAX, 1ULL << 63,    UINT64_MAX};
    if (!in->left)
        return 0;
    in->left--;
    uint8_t byte = *in->data++;
    return byte < 256 - WFS_COUNT(edges) ? byte : edges[255 - byte];
}

static wfs_strides next_strides(input *in)
{
    wfs_strides strides = {.rank = next(in)};
    for (size_t i = 0; i < wfs_min(strides.rank, WFS_MAX_STRIDED_RANK); i++) {
        strides.counts[i] = next(in);
        strides.steps[i] = next(in);
    }
    return strides;
}

static wfs_stored next_stored(input *in, bool is_coded)
{
    wfs_stored s = {0};
    s.extent.size = FILE_SIZE - next(in);
    s.extent.file_offset = next(in);
    s.extent.deflated_size = next(in);
    s.start = next(in);
    s.strides = next_strides(in);
    if (is_coded) {
        s.extent.coding.encoding = (uint32_t)next(in);
        s.extent.coding.width = (uint16_t)next(in);
        s.extent.coding.tag = (uint16_t)next(in);
        s.extent.coding.outer_size = FILE_SIZE - next(in);
        s.extent.coding.offset = next(in);
        s.extent.coding.length = FILE_SIZE - next(in);
    }
    return s;
}

static wfs_scaling next_scaling(input *in)
{
    wfs_scaling s = {0};
    uint64_t *sizes[] = {&s.rows, &s.columns, &s.block_rows, &s.block_columns};
    uint8_t *kinds[] = {&s.packing, &s.bits, &s.adjustment, &s.has_groups};
    for (size_t i = 0; i < WFS_COUNT(sizes); i++) {
        *sizes[i] = 1 + next(in);
        *kinds[i] = (uint8_t)next(in);
    }
    s.rounding = (uint16_t)(WFS_DTYPE_F32 ^ next(in));
    return s;
}

static wfs_merging next_merging(input *in)
{
    wfs_merging m = {.scale = 1};
    m.rows = next(in);
    m.columns = next(in);
    m.rank = next(in);
    m.is_transposed = (uint16_t)next(in);
    m.rounding = (uint16_t)(WFS_DTYPE_F32 ^ next(in));
    return m;
}

static wfs_decoder next_decoder(input *in)
{
    wfs_decoder d = wfs_decoder_new((wfs_extent){0}, WFS_DTYPE_UNKNOWN);
    d.dtype = (uint16_t)next(in);
    d.unit = d.dtype && d.dtype < WFS_DTYPE_COUNT ? wfs_dtype_describe(d.dtype)->block_bytes : 1;
    d.unit ^= (uint32_t)next(in);
    uint64_t bits = next(in);
    d.stages = bits & WFS_ALL_STAGES;
    d.word = (uint8_t)next(in);
    wfs_stored stored = next_stored(in, bits & 8);
    if (!(bits & 16)) {
        d.stored = stored;
        return d;
    }
    d.kind = next(in);
    d.operation.size = stored.extent.size;
    d.operation.first_operand = next(in);
    d.operation.operand_count = next(in);
    if (d.kind == WFS_OP_SCALE)
        d.operation.scale = next_scaling(in);
    else if (d.kind == WFS_OP_CAST)
        d.operation.cast.from = (uint16_t)(WFS_DTYPE_F32 ^ next(in));
    else if (d.kind == WFS_OP_MERGE)
        d.operation.merge = next_merging(in);
    else if (d.kind == WFS_OP_DIFFERENCE)
        d.operation.difference.table = next(in);
    return d;
}

static wfs_operand next_operand(input *in)
{
    wfs_operand operand = {next_decoder(in)};
    operand.source = next(in);
    operand.size = next(in);
    operand.at = next(in);
    operand.place = next_strides(in);
    return operand;
}

static void describe(void *context, wfs_text *json)
{
    wfs_text_puts(json, "{}");
}

static bool never(void *context)
{
    return false;
}

/* It starts with a deflate stream: one stored block of 200 bytes. */
static int open_source(uint8_t bytes[FILE_SIZE])
{
    for (size_t i = 0; i < FILE_SIZE; i++)
        bytes[i] = (uint8_t)(i * 7 + i / 256);
    memcpy(bytes, (uint8_t[]){1, 200, 0, 55, 255}, 5);
    return open(scratch_write("source", bytes, FILE_SIZE), O_RDONLY | O_CLOEXEC);
}

/* Returns whether the path is as long as was said. */
static bool send_source(int socket, int fd, input *in)
{
    struct stat status;
    fstat(fd, &status);
    wfs_wire_source source = {wfs_stamp_of(&status), 1 + next(in)};
    source.stamp.size += next(in);
    wfs_packet_send(socket, &source, sizeof(source), next(in) ? -1 : fd);
    wfs_packet_send(socket, "\x1b", 1, -1);
    return source.path_length == 1;
}

static void check_copy(int copy, const uint8_t *file, const wfs_range *ranges, size_t count)
{
    for (const wfs_range *r = ranges; r < ranges + count; r++) {
        uint8_t found[FILE_SIZE];
        if (r->decoder == WFS_PLAIN)
            require(wfs_within(r->from, r->length, FILE_SIZE) &&
                        pread(copy, found, r->length, (off_t)r->offset) == (ssize_t)r->length &&
                        memcmp(found, file + r->from, r->length) == 0,
                    "a plain range holds the file's bytes");
    }
}

static void converse(int socket, input *in)
{
    uint8_t file[FILE_SIZE];
    WFS_AUTOCLOSE int source = open_source(file);
    wfs_service_request request = {WFS_PROTOCOL, .device.type = WFS_DEVICE_CPU, .name = "/model"};
    wfs_wire_outline outline = {.source_count = 1};
    wfs_decoder decoders[MAX_PARTS];
    wfs_range ranges[MAX_PARTS];
    size_t count = 1 + next(in) % MAX_PARTS;
    for (size_t i = 0; i < count; i++) {
        ranges[i].length = next(in);
        ranges[i].decoder = (uint32_t)(next(in) - 1);
        decoders[i] = next_decoder(in);
        ranges[i].from = next(in);
        ranges[i].offset = outline.length + next(in);
        ranges[i].source = (uint32_t)next(in);
        outline.length = ranges[i].offset + ranges[i].length;
    }
    wfs_operand operands[MAX_PARTS];
    outline.operand_count = next(in) % MAX_PARTS;
    for (size_t i = 0; i < outline.operand_count; i++)
        operands[i] = next_operand(in);
    outline.length += next(in);
    outline.decoder_count = count + next(in);
    outline.range_count = count + next(in);
    request.ask = (uint32_t)(WFS_ASK_ATTACH + next(in));
    request.flags = (uint32_t)next(in);
    request.node = (uint32_t)next(in);

    struct wfs_lease_reply reply;
    require(wfs_packet_send(socket, &request, sizeof(request), -1) == 0 &&
                wfs_packet_receive(socket, &reply, sizeof(reply), NULL) == 0 && !reply.error,
            "our own user is heard");
    wfs_packet_send(socket, &outline, sizeof(outline), -1);
    bool is_whole = send_source(socket, source, in);
    wfs_wire_put(socket, operands, outline.operand_count, sizeof(*operands), NULL);
    wfs_packet_send(socket, decoders, count * sizeof(*decoders), -1);
    wfs_packet_send(socket, ranges, count * sizeof(*ranges), -1);
    /* A service that waits for more than it was sent gets a packet that is too long. */
    static const char filler[64 * WFS_KIB];
    if (!is_whole || outline.decoder_count != count || outline.range_count != count)
        wfs_packet_send(socket, filler, sizeof(filler), -1);

    for (wfs_report report = {0}; !report.is_final;) {
        WFS_AUTOCLOSE int copy = -1;
        require(wfs_packet_receive(socket, &report, sizeof(report), &copy) == 0, "it answers");
        if (report.error.code)
            require_message(report.error.message, sizeof(report.error.message));
        else if (report.is_final && request.ask == WFS_ASK_ATTACH)
            check_copy(copy, file, ranges, count);
        else if (request.ask == WFS_ASK_AHEAD) /* which lasts until we hang up */
            return;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    wfs_error error;
    wfs_service service = {0};
    char path[256];
    snprintf(path, sizeof(path), "%s/socket", scratch_directory());
    require(wfs_service_open(&service, &(wfs_settings){.host_limit = WFS_MIB},
                             (wfs_service_owner){never, describe}, &error) == 0,
            "there is a service");
    require((service.server = wfs_service_listen(&service, path, 0600, &error)) != NULL,
            "it listens");
    WFS_AUTOCLOSE int client = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    require(wfs_socket_connect(client, path) == 0, "the socket answers");
    converse(client, &(input){data, size});
    wfs_server_close(service.server);
    wfs_residents_clear(&service.table);
    require(service.devices.host_budget->active == 0, "nothing is left behind");
    wfs_service_clear(&service);
    return 0;
}

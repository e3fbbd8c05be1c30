/* The list of segments, which a difference has between its head and its table. */
#include "decode/packed/difference.h"

#include <string.h>
#include <zlib.h>

#define USES_BASE ((uint64_t)1 << 63)
/* The most tensors of a checkpoint, with a hole before each, and some to spare. */
#define MAX_SEGMENTS 4194304

void wfs_difference_clear(wfs_difference *difference)
{
    free(difference->segments);
    *difference = (wfs_difference){0};
}

int wfs_difference_add(wfs_difference *difference, uint64_t size, bool uses_base, wfs_error *error)
{
    wfs_segment segment = {difference->size, size, difference->blocks, uses_base};
    if (size && !WFS_APPEND(difference->segments, difference->count, segment))
        return wfs_fail_memory(error);
    difference->size += size;
    difference->blocks += wfs_packed_blocks(size);
    return 0;
}

/* The same original has other blocks with other segments, so their CRC is in the salt. */
static void settle(wfs_difference *difference, const wfs_packed_head *head, uint64_t crc)
{
    difference->salt = wfs_packed_original(head).crc + (crc << 32);
    difference->table = sizeof(*head) + (difference->count + 2) * sizeof(uint64_t);
}

void wfs_difference_start(wfs_difference *difference, const wfs_packed_head *head, wfs_text *out)
{
    uint64_t number = difference->count;
    uint64_t crc = 0;
    wfs_text_add(out, (const char *)head, sizeof(*head));
    for (size_t i = 0; i <= difference->count; i++) {
        const wfs_segment *segment = i ? &difference->segments[i - 1] : NULL;
        if (segment)
            number = segment->size | (segment->uses_base ? USES_BASE : 0);
        crc = crc32(crc, (const Bytef *)&number, sizeof(number));
        wfs_text_add(out, (const char *)&number, sizeof(number));
    }
    wfs_text_add(out, (const char *)&crc, sizeof(crc));
    settle(difference, head, crc);
}

static int fail_segments(const wfs_source *source, wfs_error *error)
{
    return wfs_fail(error, EIO, "%s: its list of segments is damaged", wfs_source_path(source));
}

int wfs_difference_open(wfs_source *source, wfs_difference *difference, wfs_error *error)
{
    wfs_packed_head head;
    uint64_t count;
    if (wfs_source_size(source) < sizeof(head))
        return 0;
    WFS_TRY(wfs_source_read(source, 0, &head, sizeof(head), error));
    wfs_packed_head sound = wfs_packed_head_new(head.size, WFS_PACKED_DIFFERENCE, head.digest);
    if (memcmp(&head, &sound, sizeof(head)) != 0)
        return 0;
    WFS_TRY(wfs_source_read(source, sizeof(head), &count, sizeof(count), error));
    if (!count || count > MAX_SEGMENTS || head.size > INT64_MAX)
        return fail_segments(source, error);
    WFS_AUTOFREE uint64_t *list = malloc((count + 2) * sizeof(*list));
    if (!list)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_source_read(source, sizeof(head), list, (count + 2) * sizeof(*list), error));
    for (size_t i = 1; i <= count; i++) {
        uint64_t size = list[i] & ~USES_BASE;
        if (!size || !wfs_within(difference->size, size, head.size))
            return fail_segments(source, error);
        WFS_TRY(wfs_difference_add(difference, size, list[i] & USES_BASE, error));
    }
    if (difference->size != head.size ||
        list[count + 1] != crc32_z(0, (const Bytef *)list, (count + 1) * sizeof(*list)))
        return fail_segments(source, error);
    settle(difference, &head, list[count + 1]);
    return 0;
}

int wfs_packed_open_any(wfs_source *source, wfs_difference *difference, wfs_extent *start,
                        wfs_error *error)
{
    WFS_TRY(wfs_difference_open(source, difference, error));
    if (!difference->count)
        return wfs_packed_open(source, start, error);
    *start = wfs_segment_extent(difference, difference->segments);
    return 0;
}

int wfs_difference_check_length(wfs_source *source, const wfs_difference *difference,
                                wfs_error *error)
{
    return wfs_packed_check_length(
        source, difference->table + difference->blocks * sizeof(uint64_t), error);
}

wfs_extent wfs_segment_extent(const wfs_difference *difference, const wfs_segment *segment)
{
    return (wfs_extent){
        .size = segment->size,
        .crc = difference->salt + segment->first_block,
        .coding = {WFS_ENCODING_PACKED, .outer_size = segment->size,
                   .length = difference->table + segment->first_block * sizeof(uint64_t)}};
}

/* Packs the input as a block, damages that behind a good checksum, and decodes it in both ways. */
#include <string.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "decode/packed/packed_block.h"
#include "fuzz.h"

/* With it, the first sum wraps. */
#define SEED (UINT64_MAX - 99)

/* The kind, the range to read, and where to do the damage. */
enum {
    WIDTH,
    SPARE,
    LEAD,
    OFFSET,
    SHORT_BY,
    PLACE,
    FLIP,
    CHOICES
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size <= CHOICES || size > WFS_BLOCK)
        return 0;
    size_t length = size - CHOICES;
    uint8_t width = data[WIDTH] & 4 ? 4 : data[WIDTH] & 2 ? 2 : 1;
    wfs_block_kind kind = {width, data[SPARE] % 5, data[LEAD] % width};
    WFS_AUTOFREE uint8_t *block = calloc(1, WFS_BLOCK_ROOM);
    size_t packed = wfs_block_pack(data + CHOICES, length, kind, SEED, block);
    require(!wfs_block_check(block, packed, SEED, length), "a new block is sound");
    require(wfs_block_check(block, packed, SEED + 1, length) != NULL, "it has one place");
    require(wfs_block_measure(block, WFS_MAX_BLOCK, length) == packed, "it tells its size");

    uint64_t sums[2];
    block[sizeof(sums) + (size_t)data[PLACE] * (1 + data[LEAD] / 4) % (packed - sizeof(sums))] ^=
        data[FLIP];
    require(!wfs_block_check(block, packed, SEED, length) == !data[FLIP], "damage shows");
    wfs_block_sum(block, packed, SEED, sums);
    memcpy(block, sums, sizeof(sums));
    if (wfs_block_check(block, packed, SEED, length))
        return 0;

    size_t offset = data[OFFSET] % length;
    size_t count = length - offset - data[SHORT_BY] % (length - offset);
    /* No larger than it has to be, so that a read past it shows. */
    WFS_AUTOFREE uint8_t *tight =
        memcpy(calloc(1, packed + WFS_BLOCK_ROOM - WFS_MAX_BLOCK), block, packed);
    WFS_AUTOFREE uint8_t *fast = malloc(count);
    WFS_AUTOFREE uint8_t *plain = malloc(count);
    wfs_block_unpack(tight, length, offset, fast, count);
    wfs_block_unpack_baseline(tight, length, offset, plain, count);
    require(memcmp(fast, plain, count) == 0, "both decoders agree");
    require(data[FLIP] || memcmp(fast, data + CHOICES + offset, count) == 0, "nothing is lost");
    return 0;
}

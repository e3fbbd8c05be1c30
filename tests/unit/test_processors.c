/* Every processor gives the same bits. The vector code is compared with the baseline, and both with
 * checksums from x86-64, where other suites compare the results with those of torch and gguf. */
#include "scratch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/cleanup.h"
#include "decode/ops/narrow.h"
#include "decode/packed/packed_block.h"

#define HALVES 65536

/* The sign of the NaN that a product such as 0 * infinity makes is the processor's own choice. */
static uLong sum_floats(uLong sum, float *floats, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (isnan(floats[i]))
            floats[i] = NAN;
    return crc32_z(sum, (const Bytef *)floats, count * sizeof(*floats));
}

static void every_code_widens_alike(void **state)
{
    /* Each half, so each byte too, and a few more that fill no vector. */
    static uint16_t codes[HALVES + 3];
    static float expected[sizeof(codes) * 2];
    static char misaligned[sizeof(expected) + 1];
    static const wfs_dtype dtypes[] = {
        WFS_DTYPE_BF16,        WFS_DTYPE_F16,         WFS_DTYPE_F8_E5M2, WFS_DTYPE_F8_E4M3,
        WFS_DTYPE_F8_E4M3FNUZ, WFS_DTYPE_F8_E5M2FNUZ, WFS_DTYPE_F8_E8M0, WFS_DTYPE_F4};
    uLong sum = 0;
    for (size_t i = 0; i < COUNT(codes); i++)
        codes[i] = (uint16_t)i;
    for (size_t i = 0; i < COUNT(dtypes); i++) {
        const wfs_dtype_info *info = wfs_dtype_describe(dtypes[i]);
        size_t count = sizeof(codes) / info->block_bytes;
        size_t size = count * info->block_elements * sizeof(float);
        wfs_widener_baseline(dtypes[i])((uint8_t *)codes, (wfs_float *)expected, count);
        wfs_widener_for(dtypes[i])((uint8_t *)codes, (wfs_float *)(misaligned + 1), count);
        assert_int_equal(memcmp(misaligned + 1, (char *)expected, size), 0);
        sum = crc32_z(sum, (const Bytef *)expected, size);
    }
    assert_int_equal(sum, 0xc28733b0);
}

static void random_blocks_widen_alike(void **state)
{
    const size_t blocks = 501;
    uLong sum = 0;
    for (wfs_dtype dtype = 0; dtype < WFS_DTYPE_COUNT; dtype++) {
        if (!wfs_dtype_widens(dtype))
            continue;
        uint64_t seed = 2;
        const wfs_dtype_info *info = wfs_dtype_describe(dtype);
        size_t count = blocks * info->block_elements;
        WFS_AUTOFREE unsigned char *bytes = random_bytes(&seed, blocks * info->block_bytes);
        WFS_AUTOFREE float *expected = malloc(count * sizeof(float));
        WFS_AUTOFREE char *misaligned = malloc(count * sizeof(float) + 1);
        wfs_widener_baseline(dtype)(bytes, (wfs_float *)expected, blocks);
        wfs_widener_for(dtype)(bytes, (wfs_float *)(misaligned + 1), blocks);
        assert_memory_equal(misaligned + 1, expected, count * sizeof(float));
        sum = sum_floats(sum, expected, count);
    }
    assert_int_equal(sum, 0x2d6647e7);
}

static void every_tie_and_its_neighbours_narrow_alike(void **state)
{
    /* Under each top half: the ties of 8 bits lie at 0, of F16 at 0x1000 to 0x8000, and of BF16 at
     * 0x8000. */
    static const uint16_t lows[] = {0,      1,      0x0fff, 0x1000, 0x1001, 0x2000, 0x3000,
                                    0x4000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff};
    static uint32_t floats[HALVES + 3];
    static uint8_t expected[COUNT(floats) * sizeof(double)];
    static uint8_t misaligned[sizeof(expected) + 1];
    uLong sum = 0;
    for (size_t low = 0; low < COUNT(lows); low++) {
        for (uint32_t i = 0; i < COUNT(floats); i++)
            floats[i] = i % HALVES << 16 | lows[low];
        for (wfs_dtype dtype = 0; dtype < WFS_DTYPE_COUNT; dtype++) {
            if (!wfs_narrower_for(dtype))
                continue;
            size_t size = COUNT(floats) * wfs_dtype_describe(dtype)->block_bytes;
            wfs_narrower_baseline(dtype)((const wfs_float *)floats, expected, COUNT(floats));
            wfs_narrower_for(dtype)((const wfs_float *)floats, misaligned + 1, COUNT(floats));
            assert_int_equal(memcmp(misaligned + 1, expected, size), 0);
            sum = crc32_z(sum, expected, size);
        }
    }
    assert_int_equal(sum, 0x5c1a11fd);
}

/* Elements of KIND with four exponents, and any other in one of twenty and in a long run. */
static unsigned char *weights_of(uint64_t *seed, wfs_block_kind kind, size_t length)
{
    unsigned char *bytes = random_bytes(seed, length);
    for (size_t top = kind.lead + kind.width - 1u; top < length; top += kind.width) {
        bool is_in_run = top > 1000 && top < 1300;
        if (!is_in_run && random_below(seed, 20))
            bytes[top] &= 0x80 | ((2 << kind.spare) - 1);
    }
    return bytes;
}

static void blocks_pack_and_unpack_alike(void **state)
{
    static const wfs_block_kind kinds[] = {{1, 2}, {2, 0}, {2, 0, 1}, {2, 3}, {4, 0}, {4, 0, 3}};
    static uint8_t block[WFS_BLOCK_ROOM];
    static uint8_t got[WFS_BLOCK];
    uint64_t seed = 5;
    uLong sum = 0;
    for (size_t i = 0; i < 2 * COUNT(kinds); i++) {
        size_t length = i % 2 ? WFS_BLOCK : WFS_BLOCK / 2 + random_below(&seed, 999);
        WFS_AUTOFREE unsigned char *bytes = weights_of(&seed, kinds[i / 2], length);
        size_t size = wfs_block_pack(bytes, length, kinds[i / 2], i, block);
        assert_in_range(size, 1, length - 1);
        assert_null(wfs_block_check(block, size, i, length));
        sum = crc32_z(sum, block, size);
        for (size_t offset = 0; offset < length; offset = 2 * offset + 333) {
            memset(got, 0, sizeof(got));
            wfs_block_unpack(block, length, offset, got, length - offset);
            assert_memory_equal(got, bytes + offset, length - offset);
            memset(got, 0, sizeof(got));
            wfs_block_unpack_baseline(block, length, offset, got, length - offset);
            assert_memory_equal(got, bytes + offset, length - offset);
        }
    }
    assert_int_equal(sum, 0x0de04bca);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_widens_alike),
        cmocka_unit_test(random_blocks_widen_alike),
        cmocka_unit_test(every_tie_and_its_neighbours_narrow_alike),
        cmocka_unit_test(blocks_pack_and_unpack_alike),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

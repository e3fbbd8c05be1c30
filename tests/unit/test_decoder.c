/* The decoders against an element-by-element reference, and the cache by the bytes that it reads.
 */
#include "scratch.h"

#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <zlib.h>

#include "decode/decoder.h"
#include "os/memory_cache.h"
#include "os/threads.h"
#include "service/resident/identity.h"

#define STORED_SIZE (3 * WFS_MIB + 40)

static wfs_source *source_of(const char *path, const void *bytes, size_t length)
{
    scratch_write(path, bytes, length);
    wfs_source *source = wfs_source_find(path, NULL);
    assert_non_null(source);
    return source;
}

/* zlib's wrapper is two bytes before the raw stream and four after it. */
static wfs_source *deflated_source(const unsigned char *bytes, size_t length, wfs_extent *extent)
{
    uLongf size = compressBound(length);
    WFS_AUTOFREE unsigned char *packed = malloc(size);
    assert_int_equal(compress2(packed, &size, bytes, length, 1), Z_OK);
    *extent = (wfs_extent){2, length, size - 6, crc32_z(0, bytes, length)};
    return source_of("deflated", packed, size);
}

static uint64_t bytes_read_so_far(void)
{
    char line[64] = "";
    FILE *file = fopen("/proc/self/io", "re");
    if (!file)
        skip();
    assert_non_null(fgets(line, sizeof(line), file));
    fclose(file);
    return strtoull(line + strlen("rchar: "), NULL, 10);
}

static void strided_swapped_and_deflated_tensors_read_right_anywhere(void **state)
{
    static const wfs_dtype dtypes[] = {WFS_DTYPE_U8, WFS_DTYPE_BF16, WFS_DTYPE_F32, WFS_DTYPE_I64};
    static const uint64_t steps[] = {0, 1, 1, 3, 17, 300, 4099};
    uint64_t seed = 1;
    wfs_extent extents[2] = {{0, STORED_SIZE}};
    WFS_AUTOFREE unsigned char *stored = random_bytes(&seed, STORED_SIZE);
    WFS_AUTOPTR(wfs_source) plain = source_of("plain", stored, STORED_SIZE);
    WFS_AUTOPTR(wfs_source) deflated = deflated_source(stored, STORED_SIZE, &extents[1]);
    for (int round = 0; round < 300; round++) {
        wfs_decoder decoder = wfs_decoder_new(extents[round % 2], dtypes[random_below(&seed, 4)]);
        uint64_t shape[4];
        uint64_t strides[4];
        uint64_t size = decoder.unit;
        for (size_t i = 0; i < COUNT(shape); i++) {
            size *= shape[i] = 1 + random_below(&seed, 16);
            strides[i] = steps[random_below(&seed, COUNT(steps))];
        }
        decoder.stored.start = random_below(&seed, WFS_MIB);
        assert_true(wfs_decoder_set_strides(&decoder, shape, strides, COUNT(shape)));
        uint64_t flip = random_below(&seed, 2) ? decoder.unit - 1 : 0;
        assert_true(!flip || wfs_decoder_set_big_endian(&decoder));

        uint64_t offset = random_below(&seed, size);
        size_t length = 1 + random_below(&seed, size - offset);
        WFS_AUTOFREE unsigned char *got = malloc(length);
        assert_int_equal(wfs_decoder_read(&decoder, NULL, round % 2 ? deflated : plain, offset, got,
                                          length, NULL),
                         0);
        for (uint64_t at = offset; at < offset + length; at++) {
            uint64_t from = decoder.stored.start + (at % decoder.unit ^ flip);
            for (uint64_t i = COUNT(shape), rest = at / decoder.unit; i-- > 0; rest /= shape[i])
                from += rest % shape[i] * strides[i] * decoder.unit;
            assert_int_equal(got[at - offset], stored[from]);
        }
    }
}

static void dequantising_reads_only_the_blocks_asked_for(void **state)
{
    uint64_t seed = 3;
    char got[100];
    WFS_AUTOFREE unsigned char *stored = random_bytes(&seed, 144000);
    WFS_AUTOPTR(wfs_source) source = source_of("plain", stored, 144000);
    wfs_decoder decoder = wfs_decoder_new((wfs_extent){0, 144000}, WFS_DTYPE_Q4_K);
    decoder.stages = WFS_STAGE_WIDEN;
    uint64_t before = bytes_read_so_far();
    assert_int_equal(
        wfs_decoder_read(&decoder, NULL, source, 500 * 1024 - 7, got, sizeof(got), NULL), 0);
    assert_in_range(bytes_read_so_far() - before, 2 * 144, 2 * 144 + 200);
}

typedef struct scatter {
    wfs_decoder decoder;
    wfs_source *source;
    atomic_int failures;
} scatter;

/* Every page of 3 MiB, in an order that jumps about. */
static void read_scattered(void *context)
{
    scatter *s = context;
    char page[4096];
    for (uint64_t i = 0; i < 768; i++)
        s->failures +=
            wfs_decoder_read(&s->decoder, NULL, s->source, (767 + i * 331) % 768 * sizeof(page),
                             page, sizeof(page), NULL) != 0;
}

static void a_tensor_is_decoded_once_in_any_order_and_by_any_number_of_threads(void **state)
{
    uint64_t seed = 4;
    WFS_AUTOFREE unsigned char *stored = random_bytes(&seed, STORED_SIZE);
    for (int kind = 1; kind < 4; kind++) {
        wfs_extent extent = {0, STORED_SIZE};
        WFS_AUTOPTR(wfs_source) source = kind & 1 ? deflated_source(stored, STORED_SIZE, &extent)
                                                  : source_of("plain", stored, STORED_SIZE);
        scatter s = {wfs_decoder_new(extent, WFS_DTYPE_F32), source};
        if (kind & 2)
            wfs_decoder_set_strides(&s.decoder, (uint64_t[]){768, 1024}, (uint64_t[]){1, 768}, 2);
        uint64_t before = bytes_read_so_far();
        wfs_thread_group group = {0};
        wfs_numa numa = {0};
        assert_int_equal(wfs_thread_group_start(&group, 4, &numa, read_scattered, &s, NULL), 0);
        wfs_thread_group_clear(&group);
        assert_int_equal(s.failures, 0);
        assert_in_range(bytes_read_so_far() - before, 3 * WFS_MIB, 3 * WFS_MIB * 5 / 4);
    }
}

static void scattered_reads_of_a_tensor_larger_than_the_cache_cost_only_themselves(void **state)
{
    enum {
        SIDE = 32768,
        READS = 50
    };
    uint64_t seed = 5;
    WFS_AUTOFREE unsigned char *stored = random_bytes(&seed, 4 * SIDE);
    WFS_AUTOPTR(wfs_source) source = source_of("plain", stored, 4 * SIDE);
    wfs_decoder decoder = wfs_decoder_new((wfs_extent){0, 4 * SIDE}, WFS_DTYPE_U8);
    wfs_decoder_set_strides(&decoder, (uint64_t[]){SIDE, SIDE}, (uint64_t[]){1, 3}, 2);
    uint64_t before = bytes_read_so_far();
    for (int i = 0; i < READS; i++) {
        unsigned char got[100];
        uint64_t offset = random_below(&seed, (uint64_t)SIDE * SIDE - sizeof(got));
        assert_int_equal(wfs_decoder_read(&decoder, NULL, source, offset, got, sizeof(got), NULL),
                         0);
        for (uint64_t at = offset; at < offset + sizeof(got); at++)
            assert_int_equal(got[at - offset], stored[at / SIDE + at % SIDE * 3]);
    }
    assert_in_range(bytes_read_so_far() - before, 1, READS * 400);
}

static void use_entry(wfs_recipe recipe, uint64_t part)
{
    WFS_AUTOPTR(wfs_cache_entry) entry = NULL;
    recipe.part = part;
    assert_int_equal(wfs_cache_get(&recipe, &entry, NULL), 0);
}

static void the_cache_keeps_its_budget_and_ends_with_the_source(void **state)
{
    WFS_AUTOPTR(wfs_source) source = source_of("plain", "x", 1);
    wfs_recipe recipe = {source, "key", 3, .size = 1, .extra = WFS_CACHE_BUDGET / 4 - 1};
    for (uint64_t i = 0; i < 6; i++)
        use_entry(recipe, (uint64_t[]){0, 1, 2, 3, 0, 4}[i]);
    for (recipe.part = 0; recipe.part < 5; recipe.part++)
        assert_int_equal(wfs_cache_has(&recipe), recipe.part != 1);
    wfs_cache_forget(source);
    recipe.part = 4;
    assert_false(wfs_cache_has(&recipe));
}

static atomic_bool clearing;

/* The cache is locked meanwhile. */
static void clear_slowly(void *bytes)
{
    clearing = true;
    usleep(200 * 1000);
}

static void *forget(void *source)
{
    wfs_cache_forget(source);
    return NULL;
}

static void a_child_can_use_the_cache_that_a_thread_had_locked_at_the_fork(void **state)
{
    WFS_AUTOPTR(wfs_source) source = source_of("plain", "x", 1);
    wfs_recipe recipe = {source, "key", 3, .size = 1, .clear = clear_slowly};
    use_entry(recipe, 0);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, forget, source), 0);
    while (!clearing)
        usleep(100);
    pid_t child = fork();
    if (child == 0) {
        alarm(30);
        _exit(wfs_cache_has(&recipe));
    }
    int status;
    pthread_join(thread, NULL);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void chunks_that_left_the_cache_cost_only_themselves_again(void **state)
{
    uint64_t seed = 6;
    wfs_extent extent;
    unsigned char got[16];
    WFS_AUTOFREE unsigned char *stored = random_bytes(&seed, STORED_SIZE);
    WFS_AUTOPTR(wfs_source) source = deflated_source(stored, STORED_SIZE, &extent);
    wfs_decoder decoder = wfs_decoder_new(extent, WFS_DTYPE_U8);
    assert_int_equal(wfs_decoder_read(&decoder, NULL, source, 3 * WFS_MIB, got, sizeof(got), NULL),
                     0);
    /* Leaves room for the inflater's states and the last two chunks. */
    use_entry((wfs_recipe){source, "", 0, .size = 1, .extra = WFS_CACHE_BUDGET - 3 * WFS_MIB / 2},
              0);
    uint64_t before = bytes_read_so_far();
    assert_int_equal(wfs_decoder_read(&decoder, NULL, source, WFS_MIB, got, sizeof(got), NULL), 0);
    assert_memory_equal(got, stored + WFS_MIB, sizeof(got));
    assert_in_range(bytes_read_so_far() - before, WFS_MIB / 2, WFS_MIB * 5 / 4);
}

static void a_source_that_changes_fails_the_read(void **state)
{
    uint64_t seed = 7;
    wfs_extent extent;
    wfs_error error;
    char got[16];
    WFS_AUTOFREE unsigned char *stored = random_bytes(&seed, 1000);
    WFS_AUTOPTR(wfs_source) source = deflated_source(stored, 1000, &extent);
    wfs_decoder decoder = wfs_decoder_new(extent, WFS_DTYPE_U8);
    assert_true(wfs_source_hold(source, NULL) >= 0);
    scratch_write("deflated", "short", 5);
    assert_int_equal(wfs_decoder_read(&decoder, NULL, source, 0, got, sizeof(got), &error), -EIO);
    assert_error(&error, EIO, "changed while it was being read");
    wfs_source_release(source);
}

/* Every bit of ITEM, which LAYOUT points to, is flipped in turn. */
static void assert_each_bit_counts(const wfs_layout *layout, void *item, size_t size)
{
    WFS_AUTO(wfs_identity) original = {0};
    assert_int_equal(wfs_identity_of(&original, layout, NULL, NULL), 0);
    for (size_t bit = 0; bit <= size * 8; bit++) {
        bool is_control = bit == size * 8;
        uint8_t *byte = (uint8_t *)item + bit / 8 % size;
        uint8_t mask = is_control ? 0 : 1U << bit % 8;
        WFS_AUTO(wfs_identity) changed = {0};
        *byte ^= mask;
        assert_int_equal(wfs_identity_of(&changed, layout, NULL, NULL), 0);
        *byte ^= mask;
        assert_int_equal(wfs_identity_equal(&original, &changed), is_control);
    }
}

static void every_bit_of_every_kind_of_decoder_tells_two_copies_apart(void **state)
{
    for (wfs_decoder_kind kind = 0; kind < WFS_DECODER_KINDS; kind++) {
        wfs_decoder decoder = wfs_decoder_new((wfs_extent){0, 8}, WFS_DTYPE_F32);
        if (kind != WFS_STORED)
            decoder = wfs_decoder_of_operation(kind, WFS_DTYPE_F32, 8);
        wfs_operand operand = {decoder};
        wfs_range range = {0, 8};
        wfs_layout layout = {.length = 8,
                             .ranges = &range,
                             .range_count = 1,
                             .decoders = &decoder,
                             .decoder_count = 1,
                             .operands = &operand,
                             .operand_count = 1};
        assert_each_bit_counts(&layout, &decoder, sizeof(decoder));
        assert_each_bit_counts(&layout, &operand, sizeof(operand));
        assert_each_bit_counts(&layout, &range, sizeof(range));
        assert_each_bit_counts(&layout, &layout.length, sizeof(layout.length));
    }
}

static void a_decoder_with_a_byte_that_has_no_meaning_is_unsound(void **state)
{
    WFS_AUTOPTR(wfs_source) source = source_of("plain", "12345678", 8);
    wfs_operand operand = {wfs_decoder_new((wfs_extent){0, 8}, WFS_DTYPE_F32), .size = 8};
    wfs_inputs inputs = {&source, 1, &operand, 1};
    wfs_decoder cast = wfs_decoder_of_operation(WFS_OP_CAST, WFS_DTYPE_F16, 4);
    cast.operation.operand_count = 1;
    cast.operation.cast.from = WFS_DTYPE_F32;
    assert_true(wfs_decoder_is_sound(&cast, &inputs, 0, 0, 4));
    for (size_t at = offsetof(wfs_decoder, operation.cast); at < sizeof(cast); at++) {
        wfs_decoder changed = cast;
        ((uint8_t *)&changed)[at] ^= 0x80;
        assert_false(wfs_decoder_is_sound(&changed, &inputs, 0, 0, 4));
    }
    cast.stages = WFS_ALL_STAGES + 1;
    assert_false(wfs_decoder_is_sound(&cast, &inputs, 0, 0, 4));
    cast.stages = 0;
    cast.kind = WFS_DECODER_KINDS;
    assert_false(wfs_decoder_is_sound(&cast, &inputs, 0, 0, 4));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(strided_swapped_and_deflated_tensors_read_right_anywhere),
        cmocka_unit_test(dequantising_reads_only_the_blocks_asked_for),
        cmocka_unit_test(a_tensor_is_decoded_once_in_any_order_and_by_any_number_of_threads),
        cmocka_unit_test(scattered_reads_of_a_tensor_larger_than_the_cache_cost_only_themselves),
        cmocka_unit_test(the_cache_keeps_its_budget_and_ends_with_the_source),
        cmocka_unit_test(a_child_can_use_the_cache_that_a_thread_had_locked_at_the_fork),
        cmocka_unit_test(chunks_that_left_the_cache_cost_only_themselves_again),
        cmocka_unit_test(a_source_that_changes_fails_the_read),
        cmocka_unit_test(every_bit_of_every_kind_of_decoder_tells_two_copies_apart),
        cmocka_unit_test(a_decoder_with_a_byte_that_has_no_meaning_is_unsound),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}

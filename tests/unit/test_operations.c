/* What a service accepts of the operations that combine checkpoints, since any client may send one.
 */
#include "scratch.h"

#include "decode/decoder.h"

#define FLOATS 12

static wfs_source *source;
static wfs_operand operands[WFS_MAX_AVERAGED + 1];

/* Gives every operand all the floats of the source. */
static int reset(void **state)
{
    static const float zeros[FLOATS];
    scratch_write("floats", zeros, sizeof(zeros));
    source = wfs_source_find("floats", NULL);
    for (size_t i = 0; i < COUNT(operands); i++)
        operands[i] = (wfs_operand){wfs_decoder_new((wfs_extent){0, sizeof(zeros)}, WFS_DTYPE_F32),
                                    .size = sizeof(zeros)};
    return source ? 0 : -1;
}

static int release(void **state)
{
    wfs_source_unref(source);
    return 0;
}

static wfs_decoder operation(wfs_decoder_kind kind, size_t first, size_t count)
{
    wfs_decoder decoder = wfs_decoder_of_operation(kind, WFS_DTYPE_F32, FLOATS * sizeof(float));
    decoder.operation.first_operand = first;
    decoder.operation.operand_count = count;
    if (kind == WFS_OP_MERGE)
        decoder.operation.merge = (wfs_merging){3, 4, 3, 1, false, WFS_DTYPE_F32};
    return decoder;
}

static bool is_sound(wfs_decoder decoder)
{
    wfs_inputs inputs = {&source, 1, operands, COUNT(operands)};
    return wfs_decoder_is_sound(&decoder, &inputs, 0, 0, decoder.operation.size);
}

static void no_operand_may_be_too_short(void **state)
{
    const wfs_decoder decoders[] = {operation(WFS_OP_AVERAGE, 0, 2), operation(WFS_OP_MERGE, 1, 3),
                                    operation(WFS_OP_DIFFERENCE, 0, 2)};
    for (size_t i = 0; i < COUNT(decoders); i++) {
        assert_true(is_sound(decoders[i]));
        operands[1].size--;
        assert_false(is_sound(decoders[i]));
        operands[1].size++;
    }
}

static void a_merge_has_a_shape_that_its_operands_fill(void **state)
{
    const wfs_merging wrong[] = {
        {3, 4, 4, 1, false, WFS_DTYPE_F32}, {12, 1, 2, 1, false, WFS_DTYPE_F32},
        {3, 4, 0, 1, false, WFS_DTYPE_F32}, {3, 0, 1, 1, false, WFS_DTYPE_F32},
        {2, 4, 1, 1, false, WFS_DTYPE_F32}, {2, 5, 1, 1, false, WFS_DTYPE_F32},
        {3, 4, 1, 1, 2, WFS_DTYPE_F32},     {3, 4, 1, 1, false, WFS_DTYPE_F64},
        {3, 4, 1, 1, false, WFS_DTYPE_I8},  {3, 4, 1, 1, false, UINT16_MAX}};
    wfs_decoder decoder = operation(WFS_OP_MERGE, 0, 3);
    for (size_t i = 0; i < COUNT(wrong); i++) {
        decoder.operation.merge = wrong[i];
        assert_false(is_sound(decoder));
    }
    assert_false(is_sound(operation(WFS_OP_MERGE, 0, 2)));
}

static void the_work_for_a_byte_is_bounded(void **state)
{
    assert_true(is_sound(operation(WFS_OP_AVERAGE, 0, WFS_MAX_AVERAGED)));
    assert_false(is_sound(operation(WFS_OP_AVERAGE, 0, WFS_MAX_AVERAGED + 1)));
    for (size_t i = 0; i < 8; i++)
        operands[i].decoder = operation(WFS_OP_AVERAGE, 8, 200);
    assert_true(is_sound(operation(WFS_OP_AVERAGE, 0, 5)));
    assert_false(is_sound(operation(WFS_OP_AVERAGE, 0, 6)));

    /* A merge may be the weights of another, but not a factor. */
    operands[10].decoder = operation(WFS_OP_MERGE, 20, 3);
    assert_true(is_sound(operation(WFS_OP_MERGE, 10, 3)));
    assert_false(is_sound(operation(WFS_OP_MERGE, 9, 3)));
    operands[30].decoder = operation(WFS_OP_DIFFERENCE, 29, 2);
    assert_false(is_sound(operands[30].decoder));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(no_operand_may_be_too_short, reset, release),
        cmocka_unit_test_setup_teardown(a_merge_has_a_shape_that_its_operands_fill, reset, release),
        cmocka_unit_test_setup_teardown(the_work_for_a_byte_is_bounded, reset, release),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}

/* File names for tensors, and what the name of a source file says. */
#include "scratch.h"

#include <string.h>

#include "base/cleanup.h"
#include "format/files/file_name.h"
#include "format/names.h"

static void awkward_names_are_escaped(void **state)
{
    static const char *const cases[][2] = {
        {"a.b-c", "a.b-c"},     {"", "%"},        {"%", "%25"},    {"a/b", "a%2Fb"},
        {"..", "%2E."},         {"-rf", "%2Drf"}, {"a\n", "a%0A"}, {"\xc3\xa9 x", "\xc3\xa9 x"},
        {"\xc2\x9b", "%C2%9B"}, {"\xff", "%FF"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        WFS_AUTO(wfs_text) text = {0};
        wfs_name_escape(&text, cases[i][0], strlen(cases[i][0]));
        assert_string_equal(text.data, cases[i][1]);
    }
}

static void a_long_name_is_cut_between_characters(void **state)
{
    static const char *const units[] = {"x", "\xe2\x82\xac", "%2F", "\xf0\x9f\x98\x80"};
    for (size_t i = 0; i < 4 * COUNT(units); i++) {
        WFS_AUTO(wfs_text) text = {0};
        wfs_text_add(&text, "abc", i % 4);
        while (text.length <= WFS_TENSOR_NAME_MAX)
            wfs_text_puts(&text, units[i / 4]);
        wfs_name_fit(&text, WFS_TENSOR_NAME_MAX, &(wfs_table){0});
        assert_in_range(text.length, WFS_TENSOR_NAME_MAX - 3, WFS_TENSOR_NAME_MAX);
        size_t kept = text.length - 17;
        assert_int_equal(text.data[kept], '~');
        assert_int_equal(strspn(text.data + kept + 1, "0123456789abcdef"), 16);
        assert_int_equal((kept - i % 4) % strlen(units[i / 4]), 0);
    }
}

static void equal_names_all_get_one_of_their_own(void **state)
{
    WFS_AUTO(wfs_table) taken = {0};
    char *names[200];
    for (uint32_t i = 0; i < COUNT(names); i++) {
        wfs_text text = {0};
        wfs_text_puts(&text, "w");
        wfs_name_fit(&text, WFS_TENSOR_NAME_MAX, &taken);
        names[i] = wfs_text_take(&text);
        assert_true(wfs_table_set(&taken, names[i], strlen(names[i]), i));
    }
    assert_string_equal(names[0], "w");
    for (uint32_t i = 0; i < COUNT(names); i++)
        assert_int_equal(wfs_table_get(&taken, names[i], strlen(names[i])), i);
    for (size_t i = 0; i < COUNT(names); i++)
        free(names[i]);
}

static void shards_and_indexes_name_their_checkpoint(void **state)
{
    static const char *const shards[][2] = {
        {"model-00001-of-00004.safetensors", "model.safetensors"},
        {"X.fp16-00001-of-00002.safetensors", "X.fp16.safetensors"},
        {"X-00002-of-00002.fp16.safetensors", "X.fp16.safetensors"},
        {"best-of-3-1-of-2.gguf", "best-of-3.gguf"},
    };
    char checkpoint[NAME_MAX + 1];
    wfs_numbering numbering;
    for (size_t i = 0; i < COUNT(shards); i++) {
        assert_true(wfs_shard_name(shards[i][0], &numbering, checkpoint));
        assert_string_equal(checkpoint, shards[i][1]);
    }
    assert_false(wfs_shard_name("model-3-of-2.safetensors", &numbering, checkpoint));
    assert_false(wfs_shard_name("mixture-of-experts.safetensors", &numbering, checkpoint));
    assert_true(wfs_index_name("X.safetensors.index.fp16.json", checkpoint));
    assert_string_equal(checkpoint, "X.fp16.safetensors");
    assert_false(wfs_index_name("model_index.json", checkpoint));
    assert_false(wfs_index_name("search.index.json", checkpoint));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(awkward_names_are_escaped),
        cmocka_unit_test(a_long_name_is_cut_between_characters),
        cmocka_unit_test(equal_names_all_get_one_of_their_own),
        cmocka_unit_test(shards_and_indexes_name_their_checkpoint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Slabs, and what else the Python package needs, through the public interface alone. */
#include "scratch.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <weightfs/weightfs.h>

/* A safetensors file of one tensor with the four bytes of DATA. */
static void write_model(const char *path, const char *name, const char *data)
{
    char bytes[256] = "";
    int length =
        snprintf(bytes + 8, sizeof(bytes) - 8,
                 "{\"%s\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[0,4]}}%s", name, data);
    bytes[0] = (char)(length - 4);
    scratch_write(path, bytes, 8 + (size_t)length);
}

static wfs_checkpoint *open_model(void)
{
    write_model("model.safetensors", "w", "1234");
    wfs_checkpoint *checkpoint = wfs_checkpoint_open(NULL, "model.safetensors", NULL);
    assert_non_null(checkpoint);
    return checkpoint;
}

static void a_new_slab_is_zeroed_and_takes_a_copy(void **state)
{
    wfs_checkpoint *checkpoint = open_model();
    wfs_slab *slab = wfs_slab_new("cpu", 6, NULL);
    assert_int_equal(wfs_slab_size(slab), 6);
    wfs_piece piece = {.length = 4, .to = (char *)wfs_slab_data(slab) + 1};
    assert_int_equal(wfs_copy_to_host(checkpoint, &piece, 1, NULL, NULL, NULL), 0);
    assert_memory_equal(wfs_slab_data(slab), ((char[]){0, '1', '2', '3', '4', 0}), 6);
    wfs_slab_free(slab);
    wfs_checkpoint_close(checkpoint);
}

static void a_slab_may_be_empty_but_not_impossible(void **state)
{
    wfs_error error;
    wfs_slab *empty = wfs_slab_new("cpu", 0, NULL);
    assert_null(wfs_slab_data(empty));
    wfs_slab_free(empty);
    wfs_slab_free(NULL);
    assert_null(wfs_slab_new("tpu", 1, &error));
    assert_error(&error, EINVAL, "\"tpu\" is no device");
    assert_null(wfs_slab_new("cpu", UINT64_MAX, &error));
    assert_error(&error, ENOMEM, "out of memory");
}

static void a_mapping_outlives_the_checkpoint_and_spares_the_file(void **state)
{
    wfs_checkpoint *checkpoint = open_model();
    wfs_tensor_origin origin;
    assert_int_equal(wfs_checkpoint_origin(checkpoint, 0, &origin, NULL), 0);
    wfs_slab *written = wfs_slab_map(checkpoint, origin.file, NULL);
    wfs_slab *other = wfs_slab_map(checkpoint, origin.file, NULL);
    wfs_checkpoint_close(checkpoint);
    assert_int_equal(wfs_slab_size(other), origin.offset + 4);
    memset((char *)wfs_slab_data(written) + origin.offset, 'x', 4);
    assert_memory_equal((char *)wfs_slab_data(other) + origin.offset, "1234", 4);
    wfs_slab_free(written);
    wfs_slab_free(other);
}

static void numbers_past_the_last_are_refused(void **state)
{
    wfs_checkpoint *checkpoint = open_model();
    wfs_tensor_origin origin;
    wfs_error error;
    assert_int_equal(wfs_checkpoint_origin(checkpoint, 1, &origin, &error), -EINVAL);
    assert_error(&error, EINVAL, "model.safetensors: it has no tensor number 1");
    assert_null(wfs_slab_map(checkpoint, 1, &error));
    assert_error(&error, EINVAL, "model.safetensors: it has no file number 1");
    assert_null(wfs_slab_map(checkpoint, WFS_NO_FILE, NULL));
    wfs_checkpoint_close(checkpoint);
}

static void a_tensor_that_is_gathered_has_no_origin(void **state)
{
    static const char npy[] = "\x93NUMPY\1\0\x39\0"
                              "{'descr': '|u1', 'fortran_order': True, 'shape': (2, 2)}\n1234";
    scratch_write("columns.npy", npy, sizeof(npy) - 1);
    wfs_checkpoint *checkpoint = wfs_checkpoint_open(NULL, "columns.npy", NULL);
    assert_non_null(checkpoint);
    wfs_tensor_origin origin;
    assert_int_equal(wfs_checkpoint_origin(checkpoint, 0, &origin, NULL), 0);
    assert_int_equal(origin.file, WFS_NO_FILE);
    wfs_checkpoint_close(checkpoint);
}

static void opening_to_copy_finds_the_named_tensors_of_shards(void **state)
{
    static const char index[] =
        "{\"weight_map\": {\"a\": \"1.safetensors\", \"b\": \"2.safetensors\"}}";
    write_model("1.safetensors", "a", "1234");
    write_model("2.safetensors", "b", "5678");
    scratch_write("m.safetensors.index.json", index, strlen(index));
    wfs_checkpoint *checkpoint =
        wfs_checkpoint_open_to_copy(NULL, "2.safetensors", &(wfs_name){"b and more", 1}, 1, NULL);
    assert_non_null(checkpoint);
    assert_int_equal(wfs_checkpoint_count(checkpoint), 1);
    char bytes[4];
    wfs_piece piece = {(uint64_t)wfs_checkpoint_find(checkpoint, "b", 1), 0, 4, bytes};
    assert_int_equal(wfs_copy_to_host(checkpoint, &piece, 1, NULL, NULL, NULL), 0);
    assert_memory_equal(bytes, "5678", 4);
    assert_false(wfs_checkpoint_in_mount(checkpoint));

    wfs_checkpoint *whole =
        wfs_checkpoint_open_to_copy(NULL, wfs_checkpoint_path(checkpoint), NULL, 0, NULL);
    assert_non_null(whole);
    assert_int_equal(wfs_checkpoint_count(whole), 2);
    assert_int_equal(wfs_checkpoint_tensor(whole, 1)->layout_offset, WFS_LAYOUT_ALIGNMENT);
    wfs_checkpoint_close(whole);
    wfs_checkpoint_close(checkpoint);
    assert_null(wfs_checkpoint_open_to_copy(NULL, "./absent", NULL, 0, NULL));
}

static void a_damaged_checkpoint_is_described_by_its_path(void **state)
{
    write_model("damaged.safetensors", "\"", "1234");
    assert_null(wfs_checkpoint_open(NULL, "damaged.safetensors", NULL));
    char *json = wfs_path_json("damaged.safetensors", NULL);
    assert_non_null(json);
    assert_non_null(strstr(json, "\"error\""));
    free(json);
    wfs_error error;
    assert_null(wfs_path_json("./absent", &error));
    assert_error(&error, ENOENT, "absent");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_new_slab_is_zeroed_and_takes_a_copy),
        cmocka_unit_test(a_slab_may_be_empty_but_not_impossible),
        cmocka_unit_test(a_mapping_outlives_the_checkpoint_and_spares_the_file),
        cmocka_unit_test(numbers_past_the_last_are_refused),
        cmocka_unit_test(a_tensor_that_is_gathered_has_no_origin),
        cmocka_unit_test(opening_to_copy_finds_the_named_tensors_of_shards),
        cmocka_unit_test(a_damaged_checkpoint_is_described_by_its_path),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}

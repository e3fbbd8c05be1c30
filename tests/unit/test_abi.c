/* Pins the binary interface. Programs that are already built depend on every number here. */
#include "scratch.h"

#include <weightfs/ioctl.h>
#include <weightfs/weightfs.h>

#define PIN_SIZE(type, size) assert_int_equal(sizeof(struct type), size)
#define PIN(type, member, offset) assert_int_equal(offsetof(struct type, member), offset)

static void constants_and_requests_keep_their_numbers(void **state)
{
    assert_int_equal(WFS_ABI_VERSION, 1);
    assert_int_equal(WFS_MAX_RANK, 32);
    assert_int_equal(WFS_LAYOUT_ALIGNMENT, 256);
    assert_int_equal(WFS_NO_FILE, UINT64_MAX);
    assert_int_equal(WFS_DEVICE_ANY, 0);
    assert_int_equal(WFS_DEVICE_CPU, 1);
    assert_int_equal(WFS_DEVICE_CUDA, 2);
    assert_int_equal(WFS_KIND_TENSOR, 1);
    assert_int_equal(WFS_KIND_CHECKPOINT, 2);
    assert_int_equal(WFS_COPY_MAX_BUFFERS, 64);
    assert_int_equal(WFS_COPY_MAX_PIECES, 256);
    assert_int_equal(WFS_COPY_THIS, 0xffffffff);
    assert_int_equal(WFS_IOC_ATTACH_KEEP, 1);
    assert_int_equal(WFS_TOKEN_SIZE, 16);
    assert_int_equal(WFS_IOC_EVICT_ALL, 1);
    assert_int_equal(WFS_IOC_EVICT_SPARE_KEPT, 2);
    assert_int_equal(WFS_DESCRIBE_STATUS, 1);
    assert_int_equal(WFS_DESCRIBE_META, 2);
    assert_int_equal(WFS_DESCRIBE_TENSORS, 3);
    assert_int_equal(WFS_DESCRIBE_SOURCE, 4);
    assert_int_equal(WFS_DESCRIBE_LOCATION, 5);
    assert_int_equal(WFS_DESCRIBE_OMISSIONS, 6);
    assert_int_equal(WFS_FEATURE_OMISSIONS, 1);
    assert_int_equal(WFS_FEATURE_PLAIN_COPIES, 2);
    assert_int_equal(WFS_FEATURE_EXTENTS, 4);
    assert_int_equal(WFS_FEATURE_PUBLISHING, 8);
    assert_int_equal(WFS_IOC_MAGIC, 0xbf);
    assert_int_equal(WFS_IOC_INFO, 0xc5a0bf01);
    assert_int_equal(WFS_IOC_GPU_COPY, 0xf458bf02);
    assert_int_equal(WFS_IOC_ATTACH, 0xc878bf03);
    assert_int_equal(WFS_IOC_EVICT, 0xc450bf04);
    assert_int_equal(WFS_IOC_STATS, 0xc518bf05);
    assert_int_equal(WFS_IOC_DESCRIBE, 0xfc38bf06);
    assert_int_equal(WFS_IOC_EVICT_NAME, 0xd450bf07);
    assert_int_equal(WFS_IOC_EXTENT, 0xd470bf08);
    assert_int_equal(WFS_HEADROOM_NONE, 0xffffffffffffffff);
    assert_int_equal(WFS_LAYOUT, 0xffffffffffffffff);
    assert_int_equal(WFS_ATTACH_COPY_ON_WRITE, 1);
    assert_int_equal(WFS_EVICT_ALL, 1);
    assert_int_equal(WFS_EVICT_SPARE_KEPT, 2);
    assert_int_equal(WFS_MESSAGE_SIZE, 1024);
}

static void ioctl_structs_keep_their_layout(void **state)
{
    PIN_SIZE(wfs_ioc_header, 1040);
    PIN(wfs_ioc_header, flags, 0);
    PIN(wfs_ioc_header, reserved, 4);
    PIN(wfs_ioc_header, version, 8);
    PIN(wfs_ioc_header, message, 16);

    PIN_SIZE(wfs_ioc_device, 24);
    PIN(wfs_ioc_device, type, 0);
    PIN(wfs_ioc_device, reserved, 4);
    PIN(wfs_ioc_device, uuid, 8);

    PIN_SIZE(wfs_ioc_info, 1440);
    PIN(wfs_ioc_info, header, 0);
    PIN(wfs_ioc_info, abi, 1040);
    PIN(wfs_ioc_info, kind, 1044);
    PIN(wfs_ioc_info, size, 1048);
    PIN(wfs_ioc_info, count, 1056);
    PIN(wfs_ioc_info, index, 1064);
    PIN(wfs_ioc_info, layout_offset, 1072);
    PIN(wfs_ioc_info, rank, 1080);
    PIN(wfs_ioc_info, shape, 1088);
    PIN(wfs_ioc_info, dtype, 1344);
    PIN(wfs_ioc_info, reserved, 1408);
    PIN(wfs_ioc_info, features, 1432);

    PIN_SIZE(wfs_ioc_buffer, 64);
    PIN(wfs_ioc_buffer, handle, 0);

    PIN_SIZE(wfs_ioc_piece, 32);
    PIN(wfs_ioc_piece, tensor, 0);
    PIN(wfs_ioc_piece, buffer, 4);
    PIN(wfs_ioc_piece, offset, 8);
    PIN(wfs_ioc_piece, length, 16);
    PIN(wfs_ioc_piece, to, 24);

    PIN_SIZE(wfs_ioc_gpu_copy, 13400);
    PIN(wfs_ioc_gpu_copy, header, 0);
    PIN(wfs_ioc_gpu_copy, device, 1040);
    PIN(wfs_ioc_gpu_copy, buffer_count, 1064);
    PIN(wfs_ioc_gpu_copy, piece_count, 1068);
    PIN(wfs_ioc_gpu_copy, done, 1072);
    PIN(wfs_ioc_gpu_copy, slice_ms, 1080);
    PIN(wfs_ioc_gpu_copy, reserved, 1084);
    PIN(wfs_ioc_gpu_copy, buffers, 1112);
    PIN(wfs_ioc_gpu_copy, pieces, 5208);

    PIN_SIZE(wfs_ioc_attach, 2168);
    PIN(wfs_ioc_attach, header, 0);
    PIN(wfs_ioc_attach, device, 1040);
    PIN(wfs_ioc_attach, node, 1064);
    PIN(wfs_ioc_attach, slice_ms, 1068);
    PIN(wfs_ioc_attach, done, 1072);
    PIN(wfs_ioc_attach, total, 1080);
    PIN(wfs_ioc_attach, size, 1088);
    PIN(wfs_ioc_attach, token, 1096);
    PIN(wfs_ioc_attach, socket, 1112);
    PIN(wfs_ioc_attach, reserved, 2136);

    PIN_SIZE(wfs_lease_reply, 256);
    PIN(wfs_lease_reply, error, 0);
    PIN(wfs_lease_reply, reserved, 4);
    PIN(wfs_lease_reply, message, 8);

    PIN_SIZE(wfs_ioc_evict, 1104);
    PIN(wfs_ioc_evict, header, 0);
    PIN(wfs_ioc_evict, device, 1040);
    PIN(wfs_ioc_evict, freed, 1064);
    PIN(wfs_ioc_evict, reserved, 1072);

    PIN_SIZE(wfs_ioc_evict_name, 5200);
    PIN(wfs_ioc_evict_name, evict, 0);
    PIN(wfs_ioc_evict_name, name, 1104);

    PIN_SIZE(wfs_ioc_memory, 32);
    PIN(wfs_ioc_memory, limit, 0);
    PIN(wfs_ioc_memory, active, 8);
    PIN(wfs_ioc_memory, mapped, 16);
    PIN(wfs_ioc_memory, headroom, 24);

    PIN_SIZE(wfs_ioc_stats, 1304);
    PIN(wfs_ioc_stats, header, 0);
    PIN(wfs_ioc_stats, device, 1040);
    PIN(wfs_ioc_stats, reads, 1064);
    PIN(wfs_ioc_stats, read_bytes, 1072);
    PIN(wfs_ioc_stats, gpu_copies, 1080);
    PIN(wfs_ioc_stats, staged_bytes, 1088);
    PIN(wfs_ioc_stats, mapped_bytes, 1096);
    PIN(wfs_ioc_stats, kernel_bytes, 1104);
    PIN(wfs_ioc_stats, direct_bytes, 1112);
    PIN(wfs_ioc_stats, loads, 1120);
    PIN(wfs_ioc_stats, evictions, 1128);
    PIN(wfs_ioc_stats, errors, 1136);
    PIN(wfs_ioc_stats, resident, 1144);
    PIN(wfs_ioc_stats, leases, 1152);
    PIN(wfs_ioc_stats, workers, 1160);
    PIN(wfs_ioc_stats, staging, 1168);
    PIN(wfs_ioc_stats, host, 1176);
    PIN(wfs_ioc_stats, gpu, 1208);
    PIN(wfs_ioc_stats, reserved, 1240);

    PIN_SIZE(wfs_ioc_describe, 15416);
    PIN(wfs_ioc_describe, header, 0);
    PIN(wfs_ioc_describe, subject, 1040);
    PIN(wfs_ioc_describe, length, 1044);
    PIN(wfs_ioc_describe, offset, 1048);
    PIN(wfs_ioc_describe, total, 1056);
    PIN(wfs_ioc_describe, reserved, 1064);
    PIN(wfs_ioc_describe, data, 1080);

    PIN_SIZE(wfs_ioc_extent, 5232);
    PIN(wfs_ioc_extent, offset, 1040);
    PIN(wfs_ioc_extent, length, 1048);
    PIN(wfs_ioc_extent, source_offset, 1056);
    PIN(wfs_ioc_extent, source_device, 1064);
    PIN(wfs_ioc_extent, source_inode, 1072);
    PIN(wfs_ioc_extent, source_size, 1080);
    PIN(wfs_ioc_extent, source_seconds, 1088);
    PIN(wfs_ioc_extent, source_nanoseconds, 1096);
    PIN(wfs_ioc_extent, original_size, 1104);
    PIN(wfs_ioc_extent, source, 1136);

    PIN_SIZE(wfs_ioc_tensor, 32);
    PIN(wfs_ioc_tensor, record_size, 0);
    PIN(wfs_ioc_tensor, name_length, 4);
    PIN(wfs_ioc_tensor, file_length, 8);
    PIN(wfs_ioc_tensor, dtype_length, 10);
    PIN(wfs_ioc_tensor, rank, 12);
    PIN(wfs_ioc_tensor, size, 16);
    PIN(wfs_ioc_tensor, layout_offset, 24);
}

static void library_structs_keep_their_layout(void **state)
{
    if (sizeof(void *) != 8)
        skip(); /* these hold pointers, and are pinned for 64-bit machines */

    PIN_SIZE(wfs_error, 1028);
    PIN(wfs_error, code, 0);
    PIN(wfs_error, message, 4);

    PIN_SIZE(wfs_file_range, 24);
    PIN(wfs_file_range, file_offset, 0);
    PIN(wfs_file_range, offset, 8);
    PIN(wfs_file_range, length, 16);

    PIN_SIZE(wfs_name, 16);
    PIN(wfs_name, bytes, 0);
    PIN(wfs_name, length, 8);

    PIN_SIZE(wfs_tensor_origin, 16);
    PIN(wfs_tensor_origin, file, 0);
    PIN(wfs_tensor_origin, offset, 8);

    PIN_SIZE(wfs_tensor, 56);
    PIN(wfs_tensor, name, 0);
    PIN(wfs_tensor, name_length, 8);
    PIN(wfs_tensor, dtype, 16);
    PIN(wfs_tensor, shape, 24);
    PIN(wfs_tensor, rank, 32);
    PIN(wfs_tensor, size, 40);
    PIN(wfs_tensor, layout_offset, 48);

    PIN_SIZE(wfs_piece, 32);
    PIN(wfs_piece, tensor, 0);
    PIN(wfs_piece, offset, 8);
    PIN(wfs_piece, length, 16);
    PIN(wfs_piece, to, 24);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(constants_and_requests_keep_their_numbers),
        cmocka_unit_test(ioctl_structs_keep_their_layout),
        cmocka_unit_test(library_structs_keep_their_layout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

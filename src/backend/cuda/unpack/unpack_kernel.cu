/* Verifies and decodes packed blocks. It accepts exactly what wfs_block_check does. */
#include <cub/block/block_scan.cuh>

#include "backend/cuda/unpack/unpack_kernel.h"
#include "decode/packed/packed_block.h"

typedef unsigned long long sum_t;
typedef cub::BlockScan<unsigned, WFS_UNPACK_THREADS, cub::BLOCK_SCAN_WARP_SCANS> scan;

constexpr unsigned WARPS = WFS_UNPACK_THREADS / WFS_GROUP;
constexpr unsigned GROUPS_EACH = WFS_BLOCK / WFS_GROUP / WFS_UNPACK_THREADS;

struct block {
    const uint8_t *__restrict__ bytes;
    wfs_block_kind kind;
    wfs_block_parts parts;

    __device__ unsigned plane(unsigned number, unsigned group) const
    {
        return __ldg((const uint32_t *)(bytes + parts.planes) + number * parts.groups + group);
    }
};

__device__ static bool has_its_sums(const uint8_t *bytes, const wfs_unpack_job &job)
{
    __shared__ sum_t sums[2];
    if (threadIdx.x < 2)
        sums[threadIdx.x] = threadIdx.x ? 0 : job.seed;
    __syncthreads();
    const uint2 *pairs = (const uint2 *)(bytes + offsetof(wfs_block_head, kind));
    sum_t plain = 0;
    sum_t weighted = 0;
    for (unsigned i = threadIdx.x; i < (job.size - offsetof(wfs_block_head, kind)) / sizeof(uint2);
         i += WFS_UNPACK_THREADS) {
        uint2 pair = __ldg(pairs + i);
        plain += (sum_t)pair.x + pair.y;
        weighted += (sum_t)(2 * i + 1) * pair.x + (sum_t)(2 * i + 2) * pair.y;
    }
    for (unsigned step = warpSize / 2; step; step /= 2) {
        plain += __shfl_down_sync(~0u, plain, step);
        weighted += __shfl_down_sync(~0u, weighted, step);
    }
    if (threadIdx.x % warpSize == 0) {
        atomicAdd(&sums[0], plain);
        atomicAdd(&sums[1], weighted);
    }
    __syncthreads();
    const wfs_block_head *head = (const wfs_block_head *)bytes;
    return sums[0] == head->sums[0] && sums[1] == head->sums[1];
}

/* Leaves in BEFORE the escapes that precede each group, and returns them all. */
__device__ static unsigned count_escapes(const block &b, unsigned *before)
{
    __shared__ scan::TempStorage storage;
    unsigned counts[GROUPS_EACH];
    unsigned total;
    for (unsigned i = 0, group = threadIdx.x * GROUPS_EACH; i < GROUPS_EACH; i++, group++)
        counts[i] = group < b.parts.groups
                        ? __popc(b.plane(0, group) & b.plane(1, group) & b.plane(2, group))
                        : 0;
    scan(storage).ExclusiveSum(counts, counts, total);
    for (unsigned i = 0; i < GROUPS_EACH; i++)
        before[threadIdx.x * GROUPS_EACH + i] = counts[i];
    __syncthreads();
    return total;
}

/* AT is a place in the original, and may be outside what the job wants. */
__device__ static void put_byte(const wfs_unpack_job &job, unsigned at, unsigned value)
{
    if (at - job.skip < job.count)
        ((uint8_t *)job.to)[at - job.skip] = (uint8_t)value;
}

/* A warp takes a group, and each lane an element. */
template <typename element>
__device__ static void put_groups(const block &b, const wfs_unpack_job &job, const unsigned *before)
{
    constexpr unsigned WIDTH = sizeof(element);
    constexpr unsigned UNIT = WFS_GROUP * WIDTH;
    unsigned lane = threadIdx.x % WFS_GROUP;
    uint64_t exponents = *(const uint64_t *)((const wfs_block_head *)b.bytes)->exponents;
    bool is_aligned = (job.to + b.kind.lead - job.skip) % WIDTH == 0;
    unsigned first = job.skip > b.kind.lead ? (job.skip - b.kind.lead) / UNIT : 0;
    unsigned end = min((unsigned)b.parts.groups, (job.skip + job.count) / UNIT + 1);
#pragma unroll 4
    for (unsigned group = first + threadIdx.x / WFS_GROUP; group < end; group += WARPS) {
        unsigned planes[] = {b.plane(0, group), b.plane(1, group), b.plane(2, group)};
        unsigned code =
            (planes[0] >> lane & 1) | (planes[1] >> lane & 1) << 1 | (planes[2] >> lane & 1) << 2;
        unsigned earlier = __popc(planes[0] & planes[1] & planes[2] & ((1u << lane) - 1));
        unsigned turned = code == WFS_ESCAPE
                              ? __ldg(b.bytes + b.parts.escapes + before[group] + earlier)
                              : (uint8_t)(exponents >> 8 * code);
        for (unsigned bit = 0; bit < b.kind.spare; bit++)
            turned |= (b.plane(WFS_CODE_PLANES + bit, group) >> lane & 1) << bit;
        for (unsigned low = WIDTH - 1; low-- > 0;)
            turned = turned << 8 | __ldg(b.bytes + b.parts.lows +
                                         (low * b.parts.groups + group) * WFS_GROUP + lane);
        element value = (element)(turned >> 1 | turned << (8 * WIDTH - 1));
        unsigned at = b.kind.lead + group * UNIT + lane * WIDTH;
        if (is_aligned && at >= job.skip && at + WIDTH <= job.skip + job.count)
            *(element *)(job.to + (at - job.skip)) = value;
        else
            for (unsigned i = 0; i < WIDTH; i++)
                put_byte(job, at + i, (unsigned)value >> 8 * i);
    }
}

/* Every thread gets the same answer. Nothing is read past the block before its size is proved. */
__device__ static bool is_sound(block &b, const wfs_unpack_job &job, unsigned *before)
{
    const wfs_block_head *head = (const wfs_block_head *)b.bytes;
    if (!has_its_sums(b.bytes, job) || !wfs_block_head_is_known(head))
        return false;
    b.kind = head->kind;
    b.parts = wfs_block_parts_of(b.kind, job.length);
    return b.parts.escapes <= job.size &&
           (b.parts.escapes + count_escapes(b, before) + 7) / 8 * 8 == job.size;
}

extern "C" __global__ void __launch_bounds__(WFS_UNPACK_THREADS)
    wfs_unpack_blocks(const __grid_constant__ wfs_unpack_launch launch)
{
    __shared__ unsigned before[WFS_BLOCK / WFS_GROUP];
    const wfs_unpack_job job = launch.jobs[blockIdx.x];
    block b = {(const uint8_t *)launch.ring + job.from};
    if (!is_sound(b, job, before)) {
        if (threadIdx.x == 0)
            atomicMin((sum_t *)launch.damage, launch.first + blockIdx.x);
        return;
    }
    if (b.kind.width == 1)
        put_groups<uint8_t>(b, job, before);
    else if (b.kind.width == 2)
        put_groups<uint16_t>(b, job, before);
    else if (b.kind.width == 4)
        put_groups<uint32_t>(b, job, before);
    unsigned loose = (unsigned)(b.parts.escapes - b.parts.loose);
    for (unsigned i = threadIdx.x; i < loose; i += WFS_UNPACK_THREADS)
        put_byte(job, i < b.kind.lead ? i : i + job.length - loose,
                 __ldg(b.bytes + b.parts.loose + i));
    for (unsigned i = threadIdx.x; i < job.zeros; i += WFS_UNPACK_THREADS)
        ((uint8_t *)job.to)[job.count + i] = 0;
}

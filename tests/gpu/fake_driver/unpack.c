/* The unpacking kernel, by way of the processor's decoder. */
#include <string.h>

#include "decode/packed/packed_block.h"
#include "fake.h"

static CUresult run_job(const wfs_unpack_launch *launch, size_t index)
{
    static uint8_t block[WFS_BLOCK_ROOM];
    static uint8_t bytes[2 * WFS_BLOCK];
    const wfs_unpack_job *job = &launch->jobs[index];
    if (job->from % 8 || !wfs_block_size_is_possible(job->size) || job->length > WFS_BLOCK ||
        job->skip + job->count > job->length || job->zeros > WFS_BLOCK)
        return VIOLATION("the job is none that the kernel can take");
    TRY(device_read(block, launch->ring + job->from, job->size));
    if (wfs_block_check(block, job->size, job->seed, job->length)) {
        uint64_t least;
        uint64_t own = launch->first + index;
        TRY(device_read(&least, launch->damage, sizeof(least)));
        return own < least ? device_write(launch->damage, &own, sizeof(own)) : CUDA_SUCCESS;
    }
    wfs_block_unpack(block, job->length, job->skip, bytes, job->count);
    memset(bytes + job->count, 0, job->zeros);
    if (!region_holding(ON_DEVICE, job->to, 1))
        return VIOLATION("the destination is not on the GPU");
    return device_write(job->to, bytes, job->count + job->zeros);
}

CUresult unpack_run(const wfs_unpack_launch *launch, size_t count)
{
    for (size_t i = 0; i < count; i++)
        TRY(run_job(launch, i));
    return CUDA_SUCCESS;
}

/* Copies host pages to device memory in 16-byte words, whatever the two alignments. */
#include <stdint.h>

#include "copy_kernel.h"

typedef unsigned __int128 word;
static_assert(sizeof(word) == WFS_KERNEL_WORD, "the host sizes its launches by this");

__device__ static word load(const char *aligned)
{
    ulonglong2 halves = *(const ulonglong2 *)aligned;
    return (word)halves.y << 64 | halves.x;
}

/* The upper part of a straddling word is what the next lane has loaded, so each byte crosses the
 * link about once. Every lane of the warp calls this. */
__device__ static word load_straddling(const char *aligned, unsigned shift, bool wanted, bool last)
{
    word low = wanted ? load(aligned) : 0;
    word high = (word)__shfl_down_sync(~0u, (unsigned long long)(low >> 64), 1) << 64 |
                __shfl_down_sync(~0u, (unsigned long long)low, 1);
    if (wanted && (last || threadIdx.x % warpSize == warpSize - 1))
        high = load(aligned + WFS_KERNEL_WORD);
    return low >> 8 * shift | high << (128 - 8 * shift);
}

/* Every aligned word that it reads holds a byte of the range, so it stays on the range's pages. */
extern "C" __global__ void wfs_copy_words(char *to, const char *from, unsigned long long length)
{
    size_t thread = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    size_t head = min((unsigned long long)(-(uintptr_t)to % WFS_KERNEL_WORD), length);
    size_t words = (length - head) / WFS_KERNEL_WORD;
    size_t tail = head + words * WFS_KERNEL_WORD;
    if (thread < head)
        to[thread] = from[thread];
    if (tail + thread < length)
        to[tail + thread] = from[tail + thread];

    unsigned shift = (uintptr_t)(from + head) % WFS_KERNEL_WORD;
    size_t lane = threadIdx.x % warpSize;
    for (size_t i = thread; i - lane < words; i += (size_t)gridDim.x * blockDim.x) {
        const char *aligned = from + head - shift + i * WFS_KERNEL_WORD;
        bool wanted = i < words;
        word value = shift    ? load_straddling(aligned, shift, wanted, i + 1 == words)
                     : wanted ? load(aligned)
                              : 0;
        if (wanted)
            ((ulonglong2 *)(to + head))[i] = {(uint64_t)value, (uint64_t)(value >> 64)};
    }
}

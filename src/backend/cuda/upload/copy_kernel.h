/* The shape of the copy kernel's launches, shared by the kernel and its caller.
 *
 * The kernel is wfs_copy_words(char *to, const char *from, unsigned long long length). */
#pragma once

#define WFS_KERNEL_NAME "wfs_copy_words"
#define WFS_KERNEL_WORD 16
#define WFS_KERNEL_THREADS 256
#define WFS_KERNEL_BLOCKS 1024

/* The mapped path's chunk: small enough that the first byte arrives soon and that filling page
 * tables overlaps the copy, large enough that a launch costs little. */
#define WFS_MAPPED_CHUNK (4 << 20)

#ifndef __cplusplus
_Static_assert(WFS_MAPPED_CHUNK == WFS_KERNEL_WORD * WFS_KERNEL_THREADS * WFS_KERNEL_BLOCKS,
               "a full chunk is one word for each thread");
#endif

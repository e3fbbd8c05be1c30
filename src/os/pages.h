/* Anonymous memory in whole pages, zeroed, and on huge pages once it is large enough. */
#pragma once

#include <stdint.h>
#include <sys/mman.h>

#include <weightfs/file.h>

#include "base/size.h"

/* Of Linux 5.14 and 6.1. Older headers lack them, and older kernels refuse them. */
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define WFS_HUGE_PAGE (2 * WFS_MIB)

/* Takes wfs_copy_size(LENGTH) bytes, where LENGTH is not 0. NULL when memory runs out. */
void *wfs_pages_new(uint64_t length);
void wfs_pages_free(void *pages, uint64_t length);

/* The bytes that could be taken without swapping, the page cache's included; 0 if unknown. */
uint64_t wfs_available_memory(void);

/* The version of NVIDIA's kernel module, which may be older than the CUDA library says. */
#pragma once

#include <stdbool.h>

/* Whether pages of the page cache may be registered. Modules before 570 mark them dirty when they
 * are released, even read-only ones, which can crash ext4 and squashfs. False if it is not known.
 */
bool wfs_module_spares_files(void);

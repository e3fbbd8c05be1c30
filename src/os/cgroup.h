/* The tightest limits of this process's cgroup and those above it; UINT64_MAX where none is set. */
#pragma once

#include <stdint.h>

uint64_t wfs_cgroup_memory(void);
/* What is left of that, counting the page cache as free. */
uint64_t wfs_cgroup_available_memory(void);
uint64_t wfs_cgroup_processors(void);

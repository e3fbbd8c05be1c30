/* Who uses a device's memory, in figures and in words. The caller has the table's lock. */
#pragma once

#include "service/resident/resident.h"

bool wfs_resident_is_on(const wfs_resident *copy, const wfs_device *device);
/* The copy that has been idle for longest, on DEVICE unless that is NULL; or NULL. */
wfs_resident *wfs_longest_idle(const wfs_residents *table, const wfs_device *device,
                               bool only_files);
/* MEMORY is what the back end says of DEVICE; the host needs none. */
struct wfs_ioc_memory wfs_usage_of(const wfs_residents *table, const wfs_device *device,
                                   const wfs_memory *memory);
void wfs_usage_holders(wfs_text *out, const wfs_resident *copy);
/* Fails with ENOMEM, and says what keeps the NEEDED bytes of COPY out. */
int wfs_usage_refuse(const wfs_resident *copy, uint64_t needed, uint64_t headroom,
                     wfs_error *error);

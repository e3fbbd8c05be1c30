/* The public forms of what the library's own code asks of a checkpoint and of a lease. */
#include <weightfs/weightfs.h>

#include "lib/checkpoint.h"
#include "lib/lease.h"

wfs_checkpoint *wfs_checkpoint_open_to_copy(wfs_engine *engine, const char *path,
                                            const wfs_name *names, size_t count, wfs_error *error)
{
    WFS_AUTOFREE wfs_slice *slices = calloc(count + 1, sizeof(*slices));
    if (!slices)
        return wfs_fail_memory_null(error);
    for (size_t i = 0; i < count; i++)
        slices[i] = (wfs_slice){names[i].bytes, names[i].length};
    wfs_error unwanted;
    return wfs_checkpoint_open_for(engine, path, slices, count, error ? error : &unwanted);
}

const char *wfs_checkpoint_path(const wfs_checkpoint *checkpoint)
{
    return checkpoint->location.path;
}

bool wfs_checkpoint_in_mount(const wfs_checkpoint *checkpoint)
{
    return wfs_checkpoint_is_mounted(checkpoint);
}

char *wfs_path_json(const char *path, wfs_error *error)
{
    wfs_error unwanted;
    return wfs_describe_path(path, error ? error : &unwanted);
}

uint64_t wfs_lease_size(const wfs_lease *lease)
{
    return lease->size;
}

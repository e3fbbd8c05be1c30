#include "ctl/ahead.h"

/* A checkpoint's files all lie in one store, so the first speaks for them. */
static bool are_remote(wfs_source *const *sources, size_t count)
{
    return count && !wfs_source_is_local(sources[0]);
}

int wfs_ahead_add(wfs_layout *ahead, const wfs_manifest *manifest,
                  const wfs_manifest_tensor *stored, uint64_t offset, uint64_t length,
                  wfs_error *error)
{
    if (!are_remote(manifest->sources, manifest->source_count))
        return 0;
    return wfs_manifest_place(manifest, stored, offset, length, ahead, ahead->length, error);
}

int wfs_ahead_start(wfs_layout *layout, wfs_error *error)
{
    WFS_TRY(wfs_layout_hold(layout, error));
    if (!are_remote(layout->sources, layout->source_count))
        return 0;
    return wfs_layout_announce(layout, 0, layout->length, error);
}

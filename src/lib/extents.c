#include "lib/extents.h"

#include "base/clock.h"
#include "base/size.h"
#include "decode/packed/packed.h"
#include "lib/mount.h"
#include "lib/open_files.h"

/* Seconds. Another mount's file could have the same path, numbers, size and time, but not so soon.
 */
#define TRUST 0.05

#define OUT_OF_REACH "the program cannot reach the mount's source, or that has changed"

void wfs_extents_clear(wfs_extents *extents)
{
    for (size_t i = 0; i < WFS_COUNT(extents->known); i++)
        wfs_source_unref(WFS_STEAL(extents->known[i].source));
}

/* In all that the daemon tells of a source. */
static bool is_as_told(const wfs_stamp *found, const wfs_stamp *told)
{
    return found->device == told->device && found->inode == told->inode &&
           found->size == told->size && found->seconds == told->seconds &&
           found->nanoseconds == told->nanoseconds;
}

/* The file that TOLD describes, open; or NULL. */
static wfs_source *reach(const wfs_source *told, const wfs_file_part *part)
{
    struct stat status;
    if (stat(wfs_source_path(told), &status) < 0)
        return NULL;
    wfs_stamp stamp = wfs_stamp_of(&status);
    if (!is_as_told(&stamp, wfs_source_stamp(told)))
        return NULL;
    WFS_AUTOPTR(wfs_source) source =
        wfs_open_files_get(wfs_source_path(told), &stamp, part->mapping, NULL);
    return source && wfs_stamp_equal(wfs_source_stamp(source), &stamp) ? WFS_STEAL(source) : NULL;
}

/* Appends what KNOWN has of the rest of PART, from SOURCE. */
static int add(wfs_layout *layout, const wfs_known_extent *known, wfs_source *source,
               const wfs_file_part *part, wfs_error *error)
{
    uint64_t skipped = part->offset + layout->length - known->offset;
    wfs_decoder original = wfs_decoder_new(known->original, WFS_DTYPE_U8);
    return wfs_layout_add(layout, layout->length, source, known->original.size ? &original : NULL,
                          known->source_offset + skipped,
                          wfs_min(known->length - skipped, part->length - layout->length), error);
}

/* With a reference to its source, which is NULL if there is none. */
static wfs_known_extent look_up(wfs_extents *extents, const wfs_file_part *part)
{
    double now = wfs_now();
    WFS_LOCK(&extents->lock);
    for (size_t i = 0; i < WFS_COUNT(extents->known); i++) {
        const wfs_known_extent *known = &extents->known[i];
        if (now < known->expires && wfs_stamp_equal(&known->file, &part->file) &&
            wfs_within(part->offset - known->offset, part->length, known->length)) {
            wfs_source_ref(known->source);
            return *known;
        }
    }
    return (wfs_known_extent){0};
}

bool wfs_extents_recall(wfs_extents *extents, const wfs_file_part *part, wfs_layout *layout)
{
    wfs_known_extent known = look_up(extents, part);
    WFS_AUTOPTR(wfs_source) told = known.source;
    WFS_AUTOPTR(wfs_source) source = told ? reach(told, part) : NULL;
    return source && add(layout, &known, source, part, NULL) == 0;
}

static void remember(wfs_extents *extents, wfs_known_extent known)
{
    WFS_LOCK(&extents->lock);
    wfs_known_extent *place = &extents->known[extents->count++ % WFS_COUNT(extents->known)];
    wfs_source_unref(place->source);
    wfs_source_ref(known.source);
    *place = known;
}

int wfs_extents_ask(wfs_extents *extents, const wfs_file_part *part, int fd, wfs_layout *layout,
                    wfs_error *error)
{
    WFS_AUTOPTR(wfs_source) told = NULL;
    WFS_AUTOPTR(wfs_source) source = NULL;
    wfs_extent original = {0};
    while (layout->length < part->length) {
        uint64_t offset = part->offset + layout->length;
        struct wfs_ioc_extent extent = {.header.flags = WFS_IOC_EXTENT_PACKED, .offset = offset};
        double expires = wfs_now() + TRUST;
        WFS_TRY(wfs_mount_ask(fd, part->mapping->path, WFS_IOC_EXTENT, &extent.header, error));
        extent.source[sizeof(extent.source) - 1] = '\0';
        wfs_stamp stamp = {extent.source_device, extent.source_inode, extent.source_size,
                           extent.source_seconds, extent.source_nanoseconds};
        if (!told && !(told = wfs_source_new(extent.source, &stamp)))
            return wfs_fail_memory(error);
        if (offset - extent.offset >= extent.length || !*extent.source ||
            (extent.original_size &&
             !wfs_within(extent.source_offset, extent.length, extent.original_size)) ||
            !wfs_stamp_equal(&stamp, wfs_source_stamp(told)))
            return wfs_fail(error, ENOTSUP,
                            "the mount makes those bytes, which no file stores as they are");
        if (!source && !(source = reach(told, part)))
            return wfs_fail(error, ENOTSUP, OUT_OF_REACH);
        if (extent.original_size && !original.size && wfs_packed_open(source, &original, NULL) < 0)
            return wfs_fail(error, ENOTSUP, OUT_OF_REACH);
        if (extent.original_size != original.size)
            return wfs_fail(error, ENOTSUP, "the mount's source has changed");
        wfs_known_extent known = {part->file,           extent.offset, extent.length, told,
                                  extent.source_offset, original,      expires};
        WFS_TRY(add(layout, &known, source, part, error));
        remember(extents, known);
    }
    return 0;
}

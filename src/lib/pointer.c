/* Copying from a pointer: the proof that it reads as a file does, which is then a layout. */
#include <linux/magic.h>
#include <math.h>
#include <string.h>
#include <sys/vfs.h>

#include "backend/cuda/gpu.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/size.h"
#include "format/reader.h"
#include "lib/checkpoint.h"
#include "lib/mount.h"
#include "lib/open_files.h"
#include "lib/pointer.h"
#include "os/mapping.h"
#include "os/process.h"
#include "source/memory.h"

/* Seconds within which a second change may get the same time as the first: a tick of the kernel's
 * clock, or of a file system that has no fractions. */
#define FINE_TICK 0.02
#define COARSE_TICK 2.0

/* Seconds for which a copy of the program's own bytes is remembered, at most. */
#define OWN_PERIOD 0.1

#define decline(error, reason) wfs_fail((error), ENOTSUP, reason)
#define OWN "the program made or changed those bytes itself"
#define REPLACED "the file was deleted or replaced after it was mapped"

typedef struct pointer {
    uint64_t address;
    uint64_t length;
    wfs_mapping mapping;
    wfs_transfer transfer;
} pointer;

static void pointer_clear(pointer *p)
{
    wfs_transfer_clear(&p->transfer);
}

static bool may_be_mounted(const wfs_engine *engine, uint64_t address)
{
    for (size_t i = 0; i < WFS_COUNT(engine->mounted); i++)
        if (engine->mounted[i].start <= address && address < engine->mounted[i].end)
            return true;
    return false;
}

static void note_mounted(wfs_engine *engine, const pointer *p)
{
    if (may_be_mounted(engine, p->address))
        return;
    size_t place = engine->mounted_count++ % WFS_COUNT(engine->mounted);
    engine->mounted[place].start = p->mapping.start;
    engine->mounted[place].end = p->mapping.end;
}

static int find_part(pointer *p, wfs_file_part *part, wfs_error *error)
{
    wfs_mapping *mapping = &p->mapping;
    if (!wfs_mapping_find(p->address, mapping) || !mapping->inode || !mapping->is_readable)
        return decline(error, "the source is not a file's mapping");
    if (p->length > mapping->end - p->address)
        return decline(error, "the source spans several mappings");
    struct stat status;
    if (stat(mapping->path, &status) < 0)
        return decline(error, "the mapped file has no name any more, or is shared memory");
    if (!S_ISREG(status.st_mode))
        return decline(error, "the source is not a file's mapping");
    *part = (wfs_file_part){mapping, wfs_stamp_of(&status),
                            mapping->offset + (p->address - mapping->start), p->length};
    return 0;
}

/* On FUSE a new version may have the old one's number, but finding it takes the old one's name. */
static bool has_kept_its_name(const pointer *p)
{
    wfs_mapping now;
    return wfs_mapping_find(p->address, &now) && strcmp(now.path, p->mapping.path) == 0;
}

static double seconds_of(struct timespec time)
{
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int add_file(pointer *p, uint64_t offset, wfs_source *file, bool is_overlay,
                    wfs_error *error)
{
    struct stat status;
    if (fstat(wfs_source_descriptor(file), &status) < 0)
        return wfs_fail(error, errno, "%s: %m", p->mapping.path);
    /* A write moves the file to the upper layer, with the same inode; a mapping stays below. */
    if (is_overlay && seconds_of(status.st_ctim) > wfs_process_began())
        return decline(error, "the file lies on an overlay, and changed while the program ran");
    return wfs_layout_add(&p->transfer.layout, 0, file, NULL, offset, p->length, error);
}

/* Once the layout is that of a mount's file. */
static int accept_mounted(wfs_engine *engine, pointer *p, wfs_error *error)
{
    if (!has_kept_its_name(p))
        return decline(error, REPLACED);
    note_mounted(engine, p);
    return 0;
}

static int make_layout(wfs_engine *engine, pointer *p, wfs_error *error)
{
    wfs_file_part part = {0};
    WFS_TRY(find_part(p, &part, error));
    if (part.file.device == p->mapping.device && part.file.inode == p->mapping.inode &&
        wfs_extents_recall(&engine->extents, &part, &p->transfer.layout))
        return accept_mounted(engine, p, error);
    WFS_AUTOPTR(wfs_source) file =
        wfs_open_files_get(p->mapping.path, &part.file, &p->mapping, error);
    if (!file)
        return wfs_fail_with(error, error);
    int fd = wfs_source_descriptor(file);
    struct statfs system;
    if (fstatfs(fd, &system) < 0)
        return wfs_fail(error, ENOTSUP, "the mapped file's file system does not answer: %m");
    bool is_fuse = system.f_type == WFS_FUSE_MAGIC;
    if (!wfs_mapping_is_of(&p->mapping, fd) || (is_fuse && !has_kept_its_name(p)))
        return decline(error, REPLACED);
    int result = is_fuse ? wfs_extents_ask(&engine->extents, &part, fd, &p->transfer.layout, error)
                         : -ENOTTY;
    if (result != -ENOTTY)
        return result < 0 ? result : accept_mounted(engine, p, error);
    return add_file(p, part.offset, file, system.f_type == OVERLAYFS_SUPER_MAGIC, error);
}

/* A dataset is mapped too, as .npy or raw bytes. It is read here and there, between the steps of a
 * program whose GPU is busy, and registering it would cost more than it gains. */
static int check_source(wfs_transfer *transfer, wfs_error *error)
{
    wfs_source *source = transfer->layout.sources[0];
    wfs_head head;
    WFS_TRY(wfs_head_read(source, &head, error));
    const wfs_reader *reader = wfs_reader_for(&head);
    bool is_packed = transfer->layout.decoder_count;
    if (!is_packed && (!reader || reader == &wfs_numpy_reader))
        return decline(error, "the file is no safetensors, GGUF or PyTorch checkpoint");
    struct stat status;
    if (fstat(wfs_source_descriptor(source), &status) < 0)
        return wfs_fail(error, errno, "%s: %m", wfs_source_path(source));
    if (fabs(wfs_clock(CLOCK_REALTIME) - seconds_of(status.st_ctim)) <
        (status.st_ctim.tv_nsec ? FINE_TICK : COARSE_TICK))
        return decline(error, "the file has only just changed");
    transfer->series = wfs_hash(0, &status.st_ctim, sizeof(status.st_ctim)) | 1;
    return 0;
}

/* Where /proc does not say which pages the program has changed, as under gVisor, the file may not
 * have its bytes. The pointer always has them, though they can only be staged from there. */
static int use_pointer(pointer *p, wfs_error *error)
{
    if (p->length < WFS_MIN_POINTER_COPY)
        return decline(error, WFS_TOO_SHORT);
    WFS_AUTOPTR(wfs_source) memory =
        wfs_source_of_memory(wfs_pointer(p->address), p->length, p->mapping.path);
    if (!memory)
        return wfs_fail_memory(error);
    wfs_transfer_clear(&p->transfer);
    p->transfer = (wfs_transfer){0};
    return wfs_layout_add(&p->transfer.layout, 0, memory, NULL, 0, p->length, error);
}

static int check_pages(pointer *p, wfs_error *error)
{
    int found = p->mapping.is_shared ? 0 : wfs_has_private_pages(p->address, p->length);
    if (found < 0)
        return use_pointer(p, error);
    return found ? decline(error, OWN) : 0;
}

/* A program's own data is most of what comes here, and is told apart soonest by a page. A training
 * loop repeats its copies, and even that would slow it. To decline wrongly only costs time. */
static bool is_own(wfs_engine *engine, uint64_t from, uint64_t length)
{
    uint64_t copy[] = {from, length, (uint64_t)(wfs_now() / OWN_PERIOD)};
    uint64_t hash = wfs_hash(0, copy, sizeof(copy));
    _Atomic uint64_t *place = &engine->declined[hash % WFS_COUNT(engine->declined)];
    if (*place != hash && wfs_has_private_pages(from, 1) <= 0)
        return false;
    *place = hash;
    return true;
}

static int accelerate(wfs_engine *engine, uint64_t to, uint64_t from, uint64_t length, void *stream,
                      wfs_error *error)
{
    WFS_TRY(wfs_gpu_check_pageable(from, error));
    if (is_own(engine, from, length))
        return decline(error, OWN);
    WFS_AUTO(pointer) p = {from, length};
    WFS_TRY(make_layout(engine, &p, error));
    WFS_TRY(check_source(&p.transfer, error));
    wfs_device device;
    WFS_TRY(wfs_gpu_await_stream(to, length, stream, &device, error));
    WFS_TRY(check_pages(&p, error));
    WFS_TRY(wfs_transfer_add_target(&p.transfer, 0, to, error));
    wfs_backend *backend;
    WFS_TRY(wfs_devices_get(&engine->devices, &device, NULL, &backend, error));
    return backend->copy(backend, &p.transfer, NULL, NULL, error);
}

int wfs_copy_from_mapping(wfs_engine *engine, void *to, const void *from, uint64_t length,
                          void *stream, wfs_error *error)
{
    if (!length)
        return 0;
    /* In a mount, even a few bytes would be read through the daemon, with all their neighbours. */
    if (length < WFS_MIN_POINTER_COPY && !may_be_mounted(engine, (uintptr_t)from))
        return decline(error, WFS_TOO_SHORT);
    wfs_error unwanted;
    return accelerate(engine, (uintptr_t)to, (uintptr_t)from, length, stream,
                      error ? error : &unwanted);
}

/* The tensor that stores all the bytes of LAYOUT as they are, or NULL. */
static const wfs_manifest_tensor *find_tensor(const wfs_manifest *manifest,
                                              const wfs_layout *layout)
{
    const wfs_range *range = layout->ranges;
    if (layout->range_count != 1 || range->decoder != WFS_PLAIN)
        return NULL;
    const wfs_stamp *stamp = wfs_source_stamp(layout->sources[range->source]);
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *tensor = &manifest->tensors[i];
        if (!tensor->decoder && range->from >= tensor->source_offset &&
            wfs_within(range->from - tensor->source_offset, range->length, tensor->info.size) &&
            wfs_stamp_equal(wfs_source_stamp(manifest->sources[tensor->source]), stamp))
            return tensor;
    }
    return NULL;
}

int wfs_checkpoint_find_mapped(wfs_checkpoint *checkpoint, const void *from, uint64_t length,
                               uint64_t *layout_offset, wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    if (!length)
        return wfs_fail(error, EINVAL, "wfs_checkpoint_find_mapped: the length is 0");
    const wfs_manifest *manifest = wfs_checkpoint_readable(checkpoint, error);
    if (!manifest)
        return wfs_fail_with(error, error);
    WFS_AUTO(pointer) p = {(uintptr_t)from, length};
    WFS_TRY(make_layout(checkpoint->engine, &p, error));
    WFS_TRY(check_source(&p.transfer, error));
    int found = p.mapping.is_shared ? 0 : wfs_has_private_pages(p.address, length);
    if (found < 0)
        return decline(error, "/proc does not say which pages the program has changed");
    if (found)
        return decline(error, OWN);
    const wfs_manifest_tensor *tensor = find_tensor(manifest, &p.transfer.layout);
    if (!tensor)
        return decline(error, "no tensor of that version of the checkpoint stores those bytes");
    *layout_offset =
        tensor->info.layout_offset + (p.transfer.layout.ranges->from - tensor->source_offset);
    return 0;
}

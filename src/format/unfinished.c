#include "format/unfinished.h"

#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include "base/size.h"
#include "base/text.h"
#include "format/io/stream.h"

/* Extents that are asked for at a time. */
#define EXTENT_BATCH 64
/* Blocks of an unwritten extent that are looked at for data which only the page cache has. */
#define SAMPLES 256
#define BLOCK 4096

WFS_DEFINE_AUTOPTR(FILE, fclose)

/* 0 past the end. */
static uint64_t read_big_endian(FILE *file, size_t size)
{
    unsigned char bytes[8];
    return fread(bytes, size, 1, file) == 1 ? wfs_number_at(bytes, size, true) : 0;
}

/* aria2 keeps its control file while it seeds, and with --force-save. That has a bit for each
 * piece, which is set once the piece is written. */
static bool aria2_has_finished(const char *control, uint64_t size)
{
    WFS_AUTOPTR(FILE) file = fopen(control, "rbe");
    if (!file || read_big_endian(file, 2) != 1)
        return false;
    read_big_endian(file, 4); /* extensions */
    long hash_length = (long)read_big_endian(file, 4);
    if (fseek(file, hash_length, SEEK_CUR) < 0)
        return false;
    uint64_t piece_size = read_big_endian(file, 4);
    uint64_t total = read_big_endian(file, 8);
    read_big_endian(file, 8); /* bytes uploaded */
    read_big_endian(file, 4); /* bytes that the bits take */
    if (!piece_size || total != size)
        return false;
    uint64_t pieces = wfs_divide_up(total, piece_size);
    for (uint64_t piece = 0; piece < pieces; piece += 8) {
        uint64_t wanted = 0xff00 >> wfs_min(pieces - piece, 8) & 0xff;
        if ((read_big_endian(file, 1) & wanted) != wanted)
            return false;
    }
    return true;
}

/* Those that write to the final name. The others rename a file when it is whole. */
static const struct {
    const char *name;
    const char *suffix;
    bool (*has_finished)(const char *control, uint64_t size); /* NULL if it then removes that */
} downloaders[] = {
    {"aria2", ".aria2", aria2_has_finished},
    {"axel", ".st"},
    {"lftp", ".lftp-pget-status"},
};

/* NAME is a path of the source's file. */
static int check_control_files(const wfs_source *source, const char *name, wfs_error *error)
{
    for (size_t i = 0; i < WFS_COUNT(downloaders); i++) {
        WFS_AUTOFREE char *control = wfs_format("%s%s", name, downloaders[i].suffix);
        if (!control)
            return wfs_fail_memory(error);
        /* A link might lead into our own mount, and no downloader makes one. */
        struct stat status;
        if (lstat(control, &status) < 0 || !S_ISREG(status.st_mode))
            continue;
        if (downloaders[i].has_finished &&
            downloaders[i].has_finished(control, wfs_source_size(source)))
            continue;
        return wfs_fail(error, EIO,
                        "%s: an unfinished download, since %s's control file %s is there; let the "
                        "download finish or resume it, or remove that if this file is whole",
                        wfs_source_path(source), downloaders[i].name, control);
    }
    return 0;
}

/* A link's target was downloaded under its own name. */
static int check_beside_target(const wfs_source *source, int fd, wfs_error *error)
{
    char link[32];
    char target[PATH_MAX];
    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, target, sizeof(target) - 1);
    if (length <= 0)
        return 0;
    target[length] = '\0';
    if (strcmp(target, wfs_source_path(source)) == 0)
        return 0;
    return check_control_files(source, target, error);
}

static bool reads_as_zeros(int fd, uint64_t offset)
{
    static const char zeros[BLOCK];
    char block[BLOCK];
    ssize_t length = pread(fd, block, sizeof(block), (off_t)offset);
    return length > 0 && memcmp(block, zeros, (size_t)length) == 0;
}

/* SEEK_HOLE finds the pages that are not cached, but takes zeros that were read for data. */
static bool lacks_data(int fd, uint64_t start, uint64_t end)
{
    off_t hole = lseek(fd, (off_t)start, SEEK_HOLE);
    if (hole >= 0 && (uint64_t)hole < end)
        return true;
    uint64_t step = wfs_round_up(wfs_divide_up(end - start, SAMPLES), BLOCK);
    for (uint64_t at = start; at < end; at += step)
        if (reads_as_zeros(fd, at))
            return true;
    return reads_as_zeros(fd, wfs_max(start, (end - 1) / BLOCK * BLOCK));
}

/* The start of the first unwritten extent that lacks data, or else SIZE. FLAGS are FIEMAP's. */
static uint64_t find_unwritten(int fd, uint64_t size, uint32_t flags)
{
    union {
        struct fiemap map;
        char room[sizeof(struct fiemap) + EXTENT_BATCH * sizeof(struct fiemap_extent)];
    } request = {.room = {0}};
    struct fiemap *map = &request.map;
    for (uint64_t at = 0; at < size;) {
        *map = (struct fiemap){.fm_start = at,
                               .fm_length = size - at,
                               .fm_flags = flags,
                               .fm_extent_count = EXTENT_BATCH};
        if (ioctl(fd, FS_IOC_FIEMAP, map) < 0)
            break;
        for (size_t i = 0; i < map->fm_mapped_extents; i++) {
            const struct fiemap_extent *extent = &map->fm_extents[i];
            uint64_t start = extent->fe_logical;
            at = wfs_min(start + extent->fe_length, size);
            if (extent->fe_flags & FIEMAP_EXTENT_UNWRITTEN && start < at &&
                lacks_data(fd, start, at))
                return start;
        }
        if (map->fm_mapped_extents < EXTENT_BATCH || at <= map->fm_start)
            break;
    }
    return size;
}

/* An extent stays unwritten until its data has left the page cache for the disk. Waiting for that
 * settles it, but takes seconds after a download, so it is kept for a file that looks unfinished.
 */
static int check_extents(const wfs_source *source, int fd, wfs_error *error)
{
    uint64_t size = wfs_source_size(source);
    if (find_unwritten(fd, size, 0) == size)
        return 0;
    uint64_t start = find_unwritten(fd, size, FIEMAP_FLAG_SYNC);
    if (start == size)
        return 0;
    return wfs_fail(error, EIO,
                    "%s: an unfinished download, since the space reserved for it from byte %ju on "
                    "was never written; wait if it is still being written, or else download it "
                    "again. If those bytes are meant to be zeros, use a copy of it",
                    wfs_source_path(source), (uintmax_t)start);
}

static int check_held(const wfs_source *source, int fd, wfs_error *error)
{
    WFS_TRY(check_control_files(source, wfs_source_path(source), error));
    WFS_TRY(check_beside_target(source, fd, error));
    return check_extents(source, fd, error);
}

int wfs_source_check_finished(wfs_source *source, wfs_error *error)
{
    /* Elsewhere a file appears only once it is whole. */
    if (!wfs_source_is_local(source))
        return 0;
    WFS_TRY(wfs_source_hold(source, error));
    int result = check_held(source, wfs_source_descriptor(source), error);
    wfs_source_release(source);
    return result;
}

wfs_holes wfs_holes_of(const char *path)
{
    wfs_holes holes = {0};
    WFS_AUTOCLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    off_t size = fd < 0 ? 0 : lseek(fd, 0, SEEK_END);
    for (off_t at = 0; at < size;) {
        off_t hole = lseek(fd, at, SEEK_HOLE);
        if (hole < 0 || hole >= size)
            break;
        at = lseek(fd, hole, SEEK_DATA);
        if (at <= hole)
            at = size;
        if (!holes.size)
            holes.first = (uint64_t)hole;
        holes.size += (uint64_t)(at - hole);
    }
    return holes;
}

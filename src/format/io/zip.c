/* Lists a zip's members, and says where each one's data lies.
 *
 * minizip walks the central directory, through the io_ functions below, which read the builder's
 * source. It never opens a member: each becomes an extent, which the decoders read later. All that
 * minizip can say of a failure is that the file is bad, so the true cause, a read that failed or a
 * lack of memory, is kept in `failure` and takes the place of any message about damage. */
#include "format/io/zip.h"

#include <string.h>
#include <unzip.h>

#include "format/io/stream.h"

#define LOCAL_MAGIC "PK\3\4"
#define LOCAL_HEADER 30
#define LOCAL_NAME_LENGTH 26
#define LOCAL_EXTRA_LENGTH 28
#define DIRECTORY_MAGIC "PK\1\2"
#define DIRECTORY_RECORD 46
#define DIRECTORY_STORED_SIZE 20
#define DIRECTORY_SIZE 24
#define DIRECTORY_HEADER_OFFSET 42
/* An extra field starts with its tag and its size, of two bytes each. */
#define EXTRA_HEADER 4
#define ZIP64_TAG 1
#define END_MAGIC "PK\5\6"
#define END_RECORD 22
#define FLAG_ENCRYPTED 1

/* A tensor's storage each, and a few records. */
#define MAX_MEMBERS (WFS_MAX_TENSORS + 100)
#define MAX_NAME_BYTES (128 * WFS_MIB)

/* Most of a window at a member's header is data that nobody asked for, so it is small. */
#define WINDOW (16 * WFS_KIB)

/* What is read at a time for a CRC, which stays in the processor's cache. */
#define CRC_BATCH (256 * WFS_KIB)

typedef struct archive {
    const wfs_builder *builder;
    wfs_stream stream;
    uint64_t base; /* of the archive in the file; all other offsets count from there */
    uint64_t size;
    uint64_t at;
    unzFile file;
    wfs_error failure; /* which minizip would report as damage */
    uint64_t name_bytes;
    uint64_t walked; /* where the last directory record that was read ends, or 0 */
    char name[UINT16_MAX + 1];
    char extra[UINT16_MAX];
} archive;

static void archive_free(archive *a)
{
    if (a->file)
        unzClose(a->file);
    wfs_stream_clear(&a->stream);
    free(a);
}
WFS_DEFINE_AUTOPTR(archive, archive_free)

static voidpf io_open(voidpf context, const void *path, int mode)
{
    return context;
}

static uLong io_read(voidpf context, voidpf handle, void *to, uLong size)
{
    archive *a = context;
    size = wfs_min(size, wfs_sub_sat(a->size, a->at));
    a->stream.at = a->base + a->at;
    a->at += size;
    if (a->failure.code)
        return 0;
    /* open_directory looks for what minizip's own allocations leave there. */
    int saved = errno;
    int result = wfs_stream_read(&a->stream, to, size, &a->failure);
    errno = saved;
    return result < 0 ? 0 : size;
}

static ZPOS64_T io_tell(voidpf context, voidpf handle)
{
    return ((archive *)context)->at;
}

static long io_seek(voidpf context, voidpf handle, ZPOS64_T offset, int origin)
{
    archive *a = context;
    if (origin == ZLIB_FILEFUNC_SEEK_CUR)
        offset += a->at;
    else if (origin == ZLIB_FILEFUNC_SEEK_END)
        offset += a->size;
    a->at = offset;
    return 0;
}

static int io_close(voidpf context, voidpf handle)
{
    return 0;
}

/* minizip asks only after a short read, and would otherwise carry on with zeros. */
static int io_failed(voidpf context, voidpf handle)
{
    return 1;
}

#define fail_archive(a, error, ...)                                                                \
    ((a)->failure.code ? wfs_fail_with((error), &(a)->failure)                                     \
                       : wfs_builder_fail((a)->builder, (error), __VA_ARGS__))
#define fail_member(a, error, format, ...)                                                         \
    fail_archive(a, error, "zip member %.300s: " format, (a)->name, ##__VA_ARGS__)

/* The numbers of a directory record that move to its zip64 field when they pass 32 bits. */
typedef struct wide_fields {
    uint64_t size;
    uint64_t stored_size;
    uint64_t header_offset;
} wide_fields;

static bool read_at(archive *a, uint64_t offset, void *to, size_t length)
{
    a->at = offset;
    return io_read(a, a, to, length) == length;
}

static wfs_slice find_zip64_field(const char *extra, size_t length)
{
    for (size_t at = 0, size; at + EXTRA_HEADER <= length; at += EXTRA_HEADER + size) {
        size = wfs_number_at(extra + at + 2, 2, false);
        if (wfs_number_at(extra + at, 2, false) == ZIP64_TAG)
            return (wfs_slice){extra + at + EXTRA_HEADER,
                               wfs_min(size, length - at - EXTRA_HEADER)};
    }
    return (wfs_slice){extra, 0};
}

/* The minizip of Debian 12 ignores the zip64 field on 64-bit systems, so it is read here. */
static bool read_wide_fields(archive *a, const unz_file_info64 *info, wide_fields *fields)
{
    /* In the order of the zip64 field, which has only those that do not fit their places. */
    static const size_t places[] = {DIRECTORY_SIZE, DIRECTORY_STORED_SIZE, DIRECTORY_HEADER_OFFSET};
    uint64_t *const numbers[] = {&fields->size, &fields->stored_size, &fields->header_offset};
    char record[DIRECTORY_RECORD];
    if (!read_at(a, unzGetOffset64(a->file), record, sizeof(record)) ||
        memcmp(record, DIRECTORY_MAGIC, strlen(DIRECTORY_MAGIC)) != 0)
        return false;
    wfs_slice wide = find_zip64_field(a->extra, info->size_file_extra);
    for (size_t i = 0, at = 0; i < WFS_COUNT(places); i++) {
        *numbers[i] = wfs_number_at(record + places[i], 4, false);
        if (*numbers[i] == UINT32_MAX && at + 8 <= wide.length) {
            *numbers[i] = wfs_number_at(wide.bytes + at, 8, false);
            at += 8;
        }
    }
    return true;
}

/* The data follows the member's own header, whose extra field need not be the directory's. */
static bool find_data(archive *a, uint64_t header_offset, uint64_t *offset)
{
    char header[LOCAL_HEADER];
    if (!read_at(a, header_offset, header, sizeof(header)))
        return false;
    *offset = header_offset + LOCAL_HEADER + wfs_number_at(header + LOCAL_NAME_LENGTH, 2, false) +
              wfs_number_at(header + LOCAL_EXTRA_LENGTH, 2, false);
    return memcmp(header, LOCAL_MAGIC, strlen(LOCAL_MAGIC)) == 0;
}

static int locate(archive *a, const unz_file_info64 *info, wfs_extent *extent, wfs_error *error)
{
    bool deflated = info->compression_method == Z_DEFLATED;
    if (info->flag & FLAG_ENCRYPTED)
        return fail_member(a, error, "encryption is unsupported");
    if (info->compression_method && !deflated)
        return fail_member(a, error, "compression method %lu is unsupported; only deflate is read",
                           info->compression_method);
    wide_fields f;
    uint64_t offset;
    if (!read_wide_fields(a, info, &f) || !find_data(a, f.header_offset, &offset))
        return fail_member(a, error, "its header is damaged");
    bool can_expand = f.size == f.stored_size;
    if (deflated)
        can_expand = wfs_divide_up(f.size, WFS_MAX_EXPANSION) <= f.stored_size;
    if (!can_expand)
        return fail_member(a, error, "%ju bytes cannot expand to %ju; the limit is %d times",
                           (uintmax_t)f.stored_size, (uintmax_t)f.size,
                           deflated ? WFS_MAX_EXPANSION : 1);
    if (!wfs_within(offset, f.stored_size, a->size))
        return fail_member(a, error, "truncated: its %ju bytes at %ju pass the end, at %ju",
                           (uintmax_t)f.stored_size, (uintmax_t)offset, (uintmax_t)a->size);
    if (deflated)
        *extent = (wfs_extent){a->base + offset, f.size, f.stored_size, info->crc};
    else
        *extent = (wfs_extent){a->base + offset, f.size};
    return 0;
}

/* A writer that is told to skip CRCs leaves 0. */
static int verify(archive *a, const wfs_extent *extent, uint64_t expected, wfs_error *error)
{
    if (!expected)
        return 0;
    WFS_AUTOFREE unsigned char *batch = malloc(wfs_min(extent->size + 1, CRC_BATCH));
    if (!batch)
        return wfs_fail_memory(error);
    /* Inflating would compare the CRC too, but without the member's name. */
    wfs_extent unchecked = *extent;
    unchecked.crc = 0;
    uLong crc = 0;
    for (uint64_t at = 0; at < extent->size; at += CRC_BATCH) {
        size_t length = wfs_min(extent->size - at, CRC_BATCH);
        WFS_TRY(wfs_extent_read(&unchecked, a->builder->source, at, batch, length, error));
        crc = crc32_z(crc, batch, length);
    }
    if (crc == expected)
        return 0;
    return fail_member(a, error,
                       "its data is damaged: the CRC checksum is %08lx, but should be %08jx; "
                       "download or copy the file again",
                       crc, (uintmax_t)expected);
}

static int add_member(wfs_archive *zip, archive *a, wfs_error *error)
{
    unz_file_info64 info;
    if (unzGetCurrentFileInfo64(a->file, &info, a->name, sizeof(a->name), a->extra,
                                sizeof(a->extra), NULL, 0))
        return fail_archive(a, error, "the zip directory is damaged");
    a->walked = unzGetOffset64(a->file) + DIRECTORY_RECORD + info.size_filename +
                info.size_file_extra + info.size_file_comment;
    a->name_bytes += info.size_filename;
    if (a->name_bytes > MAX_NAME_BYTES)
        return fail_archive(a, error, "the zip members' names are over the limit of %s",
                            WFS_SIZE(MAX_NAME_BYTES));
    wfs_slice name = {a->name, info.size_filename};
    if (wfs_slice_ends(name, "/"))
        return 0;
    if (wfs_archive_find(zip, "", name))
        return fail_member(a, error, "the name appears twice");
    wfs_extent extent = {0};
    WFS_TRY(locate(a, &info, &extent, error));
    if (a->builder->verifies)
        WFS_TRY(verify(a, &extent, info.crc, error));
    return wfs_archive_add(zip, name, extent, error);
}

/* minizip is content with the zip64 records that come before this one, the last to be written. */
static bool has_end_record(archive *a, size_t within)
{
    size_t length = wfs_min(a->size, within);
    return read_at(a, a->size - length, a->name, length) &&
           memmem(a->name, wfs_sub_sat(length, END_RECORD - strlen(END_MAGIC)), END_MAGIC,
                  strlen(END_MAGIC));
}

/* minizip takes a failed allocation for a record that is not there, and may then open a zip64
 * archive as a plain one. Only errno tells; a malloc that succeeds may set it too, but not twice
 * for the same few bytes. */
static void open_directory(archive *a)
{
    zlib_filefunc64_def io = {io_open, io_read, NULL, io_tell, io_seek, io_close, io_failed, a};
    for (int attempt = 0; attempt < 2; attempt++) {
        errno = 0;
        a->file = unzOpen2_64("", &io);
        if (errno != ENOMEM)
            return;
        if (a->file)
            unzClose(WFS_STEAL(a->file));
    }
    wfs_error_set(&a->failure, ENOMEM, "out of memory");
}

/* So that a remote source fetches the members' own headers together. Damage is told later. */
static void announce_headers(archive *a, uint64_t count)
{
    int moved = unzGoToFirstFile(a->file);
    for (uint64_t i = 0; i < count && moved == UNZ_OK; i++, moved = unzGoToNextFile(a->file)) {
        unz_file_info64 info;
        wide_fields f;
        if (unzGetCurrentFileInfo64(a->file, &info, NULL, 0, a->extra, sizeof(a->extra), NULL, 0) ||
            !read_wide_fields(a, &info, &f) || f.header_offset >= a->size)
            return;
        uint64_t length = WINDOW + (a->builder->verifies ? wfs_min(f.stored_size, a->size) : 0);
        wfs_source_announce(a->builder->source, a->base + f.header_offset,
                            wfs_min(length, a->size - f.header_offset));
    }
}

/* minizip goes by the count, which wraps at 65,536 in a writer that does not know zip64. */
static int check_count(archive *a, uint64_t count, wfs_error *error)
{
    char next[4];
    if (read_at(a, a->walked, next, sizeof(next)) &&
        memcmp(next, count ? DIRECTORY_MAGIC : LOCAL_MAGIC, sizeof(next)) != 0)
        return 0;
    return fail_archive(a, error,
                        "the zip directory is damaged: it counts %ju members, but has more; unpack "
                        "it with `unzip`, or write it again",
                        (uintmax_t)count);
}

int wfs_zip_read(wfs_archive *zip, const wfs_builder *builder, wfs_extent where, wfs_error *error)
{
    WFS_AUTOPTR(archive) a = malloc(sizeof(*a));
    if (!a)
        return wfs_fail_memory(error);
    memset(a, 0, offsetof(archive, name));
    a->builder = builder;
    a->stream = (wfs_stream){builder->source, wfs_min(WINDOW, where.size + 1)};
    a->base = where.file_offset;
    a->size = where.size;
    if (has_end_record(a, WFS_KIB) || has_end_record(a, sizeof(a->name)))
        open_directory(a);
    unz_global_info64 whole;
    if (!a->file || unzGetGlobalInfo64(a->file, &whole) != UNZ_OK)
        return fail_archive(a, error,
                            "truncated: a zip directory is expected at its end, but its %ju bytes "
                            "have none; wait if it is still being written, or else download it "
                            "again",
                            (uintmax_t)a->size);
    if (whole.number_entry > MAX_MEMBERS)
        return fail_archive(a, error, "more zip members than the limit of %d", MAX_MEMBERS);
    if (wfs_source_has_high_latency(builder->source))
        announce_headers(a, whole.number_entry);
    for (uint64_t i = 0; i < whole.number_entry; i++) {
        int moved = i == 0 ? unzGoToFirstFile(a->file) : unzGoToNextFile(a->file);
        if (moved != UNZ_OK)
            return fail_archive(a, error, "the zip directory is damaged");
        WFS_TRY(add_member(zip, a, error));
    }
    return check_count(a, whole.number_entry, error);
}

bool wfs_zip_first_name(const wfs_head *head, wfs_slice *name)
{
    if (head->length < LOCAL_HEADER || !wfs_head_starts(head, LOCAL_MAGIC, strlen(LOCAL_MAGIC)))
        return false;
    uint64_t length = wfs_number_at(head->bytes + LOCAL_NAME_LENGTH, 2, false);
    *name = (wfs_slice){(const char *)head->bytes + LOCAL_HEADER,
                        wfs_min(length, head->length - LOCAL_HEADER)};
    return true;
}

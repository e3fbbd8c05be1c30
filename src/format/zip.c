/* minizip reads the directory and finds each member's data; the decoders read the data itself. */
#include "format/zip.h"

#include <string.h>
#include <unzip.h>

#include "format/stream.h"

#define LOCAL_MAGIC "PK\3\4"
#define LOCAL_HEADER 30
#define LOCAL_NAME_LENGTH 26
#define FLAG_ENCRYPTED 1

/* A tensor's storage each, and a few records. */
#define MOST_MEMBERS (WFS_MAX_TENSORS + 100)
#define MOST_NAME_BYTES (128 * WFS_MIB)
/* Deflate's own ceiling: 258 bytes from two bits. A member that claims more is lying. */
#define MOST_EXPANSION 1032

/* Most of a window at a member's header is data that nobody asked for, so it is small. */
#define WINDOW (16 * WFS_KIB)

typedef struct archive {
    const wfs_builder *builder;
    wfs_stream stream;
    unzFile file;
    wfs_error failure; /* of a read, which minizip would report as damage */
    uint64_t name_bytes;
    char name[UINT16_MAX + 1];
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
    size = wfs_min(size, wfs_stream_left(&a->stream));
    return a->failure.code || wfs_stream_read(&a->stream, to, size, &a->failure) < 0 ? 0 : size;
}

static ZPOS64_T io_tell(voidpf context, voidpf handle)
{
    return ((archive *)context)->stream.at;
}

static long io_seek(voidpf context, voidpf handle, ZPOS64_T offset, int origin)
{
    wfs_stream *stream = &((archive *)context)->stream;
    stream->at = offset + (origin == ZLIB_FILEFUNC_SEEK_CUR   ? stream->at
                           : origin == ZLIB_FILEFUNC_SEEK_END ? wfs_source_size(stream->source)
                                                              : 0);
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

void wfs_zip_clear(wfs_zip *zip)
{
    free(zip->members);
    wfs_table_clear(&zip->by_name);
    wfs_pool_clear(&zip->pool);
}

#define fail_archive(a, error, ...)                                                                \
    ((a)->failure.code ? wfs_fail_with((error), &(a)->failure)                                     \
                       : wfs_builder_fail((a)->builder, (error), __VA_ARGS__))
#define fail_member(a, error, format, ...)                                                         \
    fail_archive(a, error, "zip member %.300s: " format, (a)->name, ##__VA_ARGS__)

static int locate(archive *a, const unz_file_info64 *info, wfs_extent *extent, wfs_error *error)
{
    bool deflated = info->compression_method == Z_DEFLATED;
    if (info->flag & FLAG_ENCRYPTED)
        return fail_member(a, error, "encryption is unsupported");
    if (info->compression_method && !deflated)
        return fail_member(a, error, "compression method %lu is unsupported; only deflate is read",
                           info->compression_method);
    if (deflated ? info->uncompressed_size / MOST_EXPANSION > info->compressed_size ||
                       (info->uncompressed_size && !info->compressed_size)
                 : info->uncompressed_size != info->compressed_size)
        return fail_member(a, error, "%ju bytes cannot expand to %ju; the limit is %d times",
                           (uintmax_t)info->compressed_size, (uintmax_t)info->uncompressed_size,
                           deflated ? MOST_EXPANSION : 1);
    int result = unzOpenCurrentFile2(a->file, NULL, NULL, 1);
    if (result == UNZ_INTERNALERROR)
        return wfs_fail_memory(error);
    if (result != UNZ_OK)
        return fail_member(a, error, "its header is damaged");
    *extent = (wfs_extent){unzGetCurrentFileZStreamPos64(a->file), info->uncompressed_size,
                           deflated ? info->compressed_size : 0, deflated ? info->crc : 0};
    unzCloseCurrentFile(a->file);
    if (!wfs_within(extent->file_offset, info->compressed_size, wfs_source_size(a->stream.source)))
        return fail_member(a, error, "truncated: its %ju bytes at %ju pass the end, at %ju",
                           (uintmax_t)info->compressed_size, (uintmax_t)extent->file_offset,
                           (uintmax_t)wfs_source_size(a->stream.source));
    return 0;
}

static int add_member(wfs_zip *zip, archive *a, wfs_error *error)
{
    unz_file_info64 info;
    if (unzGetCurrentFileInfo64(a->file, &info, a->name, sizeof(a->name), NULL, 0, NULL, 0))
        return fail_archive(a, error, "the zip directory is damaged");
    a->name_bytes += info.size_filename;
    if (a->name_bytes > MOST_NAME_BYTES)
        return fail_archive(a, error, "the zip members' names are over the limit of %s",
                            WFS_SIZE(MOST_NAME_BYTES));
    if (info.size_filename && a->name[info.size_filename - 1] == '/')
        return 0;
    if (wfs_zip_find(zip, a->name, info.size_filename))
        return fail_member(a, error, "the name appears twice");
    wfs_zip_member member = {
        {wfs_pool_copy(&zip->pool, a->name, info.size_filename), info.size_filename}};
    WFS_TRY(locate(a, &info, &member.extent, error));
    if (!member.name.bytes ||
        !wfs_table_set(&zip->by_name, member.name.bytes, member.name.length,
                       (uint32_t)zip->count) ||
        !WFS_APPEND(zip->members, zip->count, member))
        return wfs_fail_memory(error);
    return 0;
}

int wfs_zip_read(wfs_zip *zip, const wfs_builder *builder, wfs_error *error)
{
    WFS_AUTOPTR(archive) a = calloc(1, sizeof(*a));
    if (!a)
        return wfs_fail_memory(error);
    a->builder = builder;
    a->stream = (wfs_stream){builder->source, WINDOW};
    zlib_filefunc64_def io = {io_open, io_read, NULL, io_tell, io_seek, io_close, io_failed, a};
    unz_global_info64 whole;
    a->file = unzOpen2_64("", &io);
    if (!a->file || unzGetGlobalInfo64(a->file, &whole) != UNZ_OK)
        return fail_archive(a, error,
                            "truncated: a zip directory is expected at its end, but its %ju bytes "
                            "have none; wait if it is still being written, or else download it "
                            "again",
                            (uintmax_t)wfs_source_size(builder->source));
    if (whole.number_entry > MOST_MEMBERS)
        return fail_archive(a, error, "more zip members than the limit of %d", MOST_MEMBERS);
    for (uint64_t i = 0; i < whole.number_entry; i++) {
        if ((i ? unzGoToNextFile(a->file) : unzGoToFirstFile(a->file)) != UNZ_OK)
            return fail_archive(a, error, "the zip directory is damaged");
        WFS_TRY(add_member(zip, a, error));
    }
    return 0;
}

const wfs_zip_member *wfs_zip_find(const wfs_zip *zip, const char *name, size_t length)
{
    uint32_t index = wfs_table_get(&zip->by_name, name, length);
    return index == WFS_ABSENT ? NULL : &zip->members[index];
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

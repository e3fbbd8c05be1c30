/* The mapped file of <weightfs/file.h>. */
#include <weightfs/file.h>

#include <string.h>
#include <sys/mman.h>

#include "base/text.h"
#include "decode/dtype.h"
#include "layout/transfer.h"
#include "os/pages.h"

struct wfs_file {
    wfs_refs refs;
    char *bytes; /* NULL when empty */
    uint64_t len;
    bool mapped;
    char path[];
};

struct wfs_array {
    wfs_file *file;
    const void *data;
    uint64_t size;
    void *copy;
};

WFS_DEFINE_AUTOPTR(wfs_file, wfs_file_unref)

static wfs_file *new_file(const char *path, uint64_t len)
{
    wfs_file *file = malloc(sizeof(*file) + strlen(path) + 1);
    if (file) {
        *file = (wfs_file){.refs = 1, .len = len};
        memcpy(file->path, path, strlen(path) + 1);
    }
    return file;
}

wfs_file *wfs_file_open(const char *path, wfs_error *error)
{
    WFS_AUTOPTR(wfs_source) source = wfs_source_find(path, error);
    if (!source || wfs_source_hold(source, error) < 0)
        return NULL;
    int fd = wfs_source_descriptor(source);
    WFS_AUTOPTR(wfs_file) file = new_file(path, wfs_source_size(source));
    if (!file)
        return wfs_fail_memory_null(error);
    if (file->len) {
        void *bytes = mmap(NULL, file->len, PROT_READ, MAP_SHARED, fd, 0);
        if (bytes == MAP_FAILED)
            return wfs_fail_null(error, errno, "%s: cannot be mapped: %m", path);
        file->bytes = bytes;
        file->mapped = true;
    }
    return WFS_STEAL(file);
}

static int read_into(wfs_file *file, wfs_source *source, const wfs_file_range *ranges, size_t count,
                     unsigned threads, wfs_error *error)
{
    WFS_AUTO(wfs_transfer) transfer = {0};
    for (size_t i = 0; i < count; i++) {
        const wfs_file_range *range = &ranges[i];
        if (!wfs_within(range->offset, range->length, file->len))
            return wfs_fail(error, EINVAL,
                            "%s: range %zu passes the end of the %ju bytes asked for", file->path,
                            i, (uintmax_t)file->len);
        WFS_TRY(wfs_layout_add(&transfer.layout, range->offset, source, NULL, range->file_offset,
                               range->length, error));
    }
    if (file->len && !(file->bytes = wfs_pages_new(file->len)))
        return wfs_fail(error, ENOMEM, "%s: out of memory for %s", file->path, WFS_SIZE(file->len));
    WFS_TRY(wfs_transfer_add_target(&transfer, 0, (uintptr_t)file->bytes, error));
    wfs_settings settings = {.io = WFS_IO_BUFFERED, .threads = threads};
    return wfs_transfer_fill(&transfer, &settings, true, NULL, error);
}

wfs_file *wfs_file_read_ranges(const char *path, const wfs_file_range *ranges, size_t count,
                               uint64_t len, unsigned threads, wfs_error *error)
{
    WFS_AUTOPTR(wfs_source) source = wfs_source_find(path, error);
    if (!source)
        return NULL;
    WFS_AUTOPTR(wfs_file) file = new_file(path, len);
    if (!file)
        return wfs_fail_memory_null(error);
    return read_into(file, source, ranges, count, threads, error) < 0 ? NULL : WFS_STEAL(file);
}

wfs_file *wfs_file_ref(wfs_file *file)
{
    wfs_refs_take(&file->refs);
    return file;
}

void wfs_file_unref(wfs_file *file)
{
    if (!file || !wfs_refs_drop(&file->refs))
        return;
    if (file->mapped)
        munmap(file->bytes, file->len);
    else
        wfs_pages_free(file->bytes, file->len);
    free(file);
}

uint64_t wfs_file_len(const wfs_file *file)
{
    return file->len;
}

const void *wfs_file_bytes(const wfs_file *file)
{
    static const max_align_t nothing;
    return file->bytes ? (const void *)file->bytes : &nothing;
}

wfs_array *wfs_file_array(wfs_file *file, uint64_t offset, const char *dtype, const uint64_t *shape,
                          size_t rank, wfs_error *error)
{
    wfs_dtype type = wfs_dtype_find(dtype, strlen(dtype));
    uint64_t size;
    if (type == WFS_DTYPE_UNKNOWN)
        return wfs_fail_null(error, EINVAL, "%s: there is no dtype called %s", file->path, dtype);
    int result = wfs_dtype_size(type, shape, rank, &size);
    if (result < 0)
        return wfs_fail_null(
            error, -result, "%s: the shape %s of %s", file->path,
            result == -EINVAL ? "does not fill whole blocks" : "overflows the size", dtype);
    if (!wfs_within(offset, size, file->len))
        return wfs_fail_null(error, EINVAL, "%s: %ju bytes at %ju pass the end, at %ju", file->path,
                             (uintmax_t)size, (uintmax_t)offset, (uintmax_t)file->len);

    WFS_AUTOFREE wfs_array *array = malloc(sizeof(*array));
    if (!array)
        return wfs_fail_memory_null(error);
    const char *bytes = wfs_file_bytes(file);
    *array = (wfs_array){.data = size ? bytes + offset : bytes, .size = size};
    if (size && offset % wfs_dtype_alignment(type)) {
        array->copy = wfs_pages_new(size);
        if (!array->copy)
            return wfs_fail_memory_null(error);
        array->data = memcpy(array->copy, array->data, size);
    }
    array->file = wfs_file_ref(file);
    return WFS_STEAL(array);
}

const void *wfs_array_data(const wfs_array *array)
{
    return array->data;
}

uint64_t wfs_array_size(const wfs_array *array)
{
    return array->size;
}

bool wfs_array_is_view(const wfs_array *array)
{
    return !array->copy;
}

void wfs_array_free(wfs_array *array)
{
    if (!array)
        return;
    wfs_pages_free(array->copy, array->size);
    wfs_file_unref(array->file);
    free(array);
}

/* The mapped file: the bytes of any file, and typed arrays inside them.
 *
 * A wfs_file is reference-counted and safe to share between threads. Every array holds a
 * reference, so the bytes live as long as any array made from them. */
#ifndef WEIGHTFS_FILE_H
#define WEIGHTFS_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <weightfs/error.h>

typedef struct wfs_file wfs_file;
typedef struct wfs_array wfs_array;

/* Maps PATH read-only. If the file is truncated afterwards, touching the lost pages raises SIGBUS,
 * as with any mapping; wfs_file_read_ranges has no such hazard. */
WFS_API wfs_file *wfs_file_open(const char *path, wfs_error *error);

/* LENGTH bytes from FILE_OFFSET in the file, placed at OFFSET in the result. */
typedef struct wfs_file_range {
    uint64_t file_offset;
    uint64_t offset;
    uint64_t length;
} wfs_file_range;

/* Reads RANGES of PATH into new storage of LEN bytes, with zeros between them. Ranges that are not
 * in increasing order of offset, overlap, or pass the end of the file or of LEN are refused.
 * One thread reads for each 64 MiB, up to THREADS (0 means 8). */
WFS_API wfs_file *wfs_file_read_ranges(const char *path, const wfs_file_range *ranges, size_t count,
                                       uint64_t len, unsigned threads, wfs_error *error);

WFS_API wfs_file *wfs_file_ref(wfs_file *file);
WFS_API void wfs_file_unref(wfs_file *file);
WFS_API uint64_t wfs_file_len(const wfs_file *file);
/* Never NULL, even for an empty file. */
WFS_API const void *wfs_file_bytes(const wfs_file *file);

/* The array of DTYPE ("BF16") and SHAPE at OFFSET: a view where OFFSET is a multiple of the element
 * size, otherwise an aligned copy. Both are host memory, which a GPU can read directly only if it
 * uses the host's page tables. The caller frees the array. */
WFS_API wfs_array *wfs_file_array(wfs_file *file, uint64_t offset, const char *dtype,
                                  const uint64_t *shape, size_t rank, wfs_error *error);
WFS_API const void *wfs_array_data(const wfs_array *array);
WFS_API uint64_t wfs_array_size(const wfs_array *array);
WFS_API bool wfs_array_is_view(const wfs_array *array);
WFS_API void wfs_array_free(wfs_array *array);

/* The memory that LEN bytes take when mapped, and when copied or read by ranges. */
WFS_API uint64_t wfs_mapping_size(uint64_t len);
WFS_API uint64_t wfs_copy_size(uint64_t len);

#endif

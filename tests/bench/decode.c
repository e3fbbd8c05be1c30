/* Times the reads behind npy/ on one thread, without FUSE. decode.py runs it.
 *
 * usage: bench-decode CHECKPOINT TENSOR RUNS sequential|scattered|memory
 * Prints the best run's processor seconds. Each run parses the checkpoint anew, so it starts with
 * nothing decoded, and fills new memory, as the libraries that it is compared with do. "memory"
 * times just the conversion of a plainly stored tensor that has been read already. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "decode/widen.h"
#include "format/numpy/npy.h"
#include "lib/checkpoint.h"
#include "os/pages.h"

/* The kernel's read-ahead, and a page. */
#define SEQUENTIAL_READ (128 * WFS_KIB)
#define SCATTERED_READ (4 * WFS_KIB)
/* A prime, so that stepping by it visits every page of any tensor once. */
#define JUMP 1000003

static int read_all(const wfs_layout *layout, char *to, bool scattered, wfs_error *error)
{
    uint64_t size = scattered ? SCATTERED_READ : SEQUENTIAL_READ;
    uint64_t count = wfs_divide_up(layout->length, size);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t at = (scattered ? i * JUMP % count : i) * size;
        WFS_TRY(
            wfs_read_ranges(layout, at, to + at, wfs_min(size, layout->length - at), NULL, error));
    }
    return 0;
}

static int time_conversion(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                           double *seconds, wfs_error *error)
{
    uint64_t size = stored->info.size;
    if (stored->decoder || !size || !wfs_dtype_widens(stored->dtype))
        return wfs_fail(error, EINVAL, "%s: not a plain tensor that widens", stored->info.name);
    uint8_t *from = wfs_pages_new(size);
    wfs_float *to = wfs_pages_new(wfs_widened_size(stored));
    wfs_source *source = manifest->sources[stored->source];
    int result = from && to ? wfs_source_read(source, stored->source_offset, from, size, error)
                            : wfs_fail_memory(error);
    clock_t start = clock();
    if (result == 0)
        wfs_widener_for(stored->dtype)(from, to,
                                       size / wfs_dtype_describe(stored->dtype)->block_bytes);
    wfs_pages_free(to, wfs_widened_size(stored));
    *seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    wfs_pages_free(from, size);
    return result;
}

static int time_run(char **argv, double *seconds, wfs_error *error)
{
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = wfs_checkpoint_open(NULL, argv[1], error);
    if (!checkpoint)
        return wfs_fail_with(error, error);
    const wfs_manifest *manifest = checkpoint->manifest;
    int64_t index = wfs_checkpoint_find(checkpoint, argv[2], strlen(argv[2]));
    if (index < 0 || !wfs_npy_serves_tensor(&manifest->tensors[index]))
        return wfs_fail(error, ENOENT, "%s: no such tensor under npy/", argv[2]);
    if (strcmp(argv[4], "memory") == 0)
        return time_conversion(manifest, &manifest->tensors[index], seconds, error);
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(wfs_npy_layout(manifest, &manifest->tensors[index], &layout, error));
    WFS_TRY(wfs_layout_hold(&layout, error));

    clock_t start = clock();
    char *to = wfs_pages_new(layout.length);
    if (!to)
        return wfs_fail_memory(error);
    int result = read_all(&layout, to, strcmp(argv[4], "scattered") == 0, error);
    wfs_pages_free(to, layout.length);
    *seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    return result;
}

int main(int argc, char **argv)
{
    if (argc != 5) {
        fputs("usage: bench-decode CHECKPOINT TENSOR RUNS sequential|scattered|memory\n", stderr);
        return 2;
    }
    double best = 0;
    for (long run = strtol(argv[3], NULL, 10); run > 0; run--) {
        double seconds = 0;
        wfs_error error;
        if (time_run(argv, &seconds, &error) < 0) {
            wfs_log("%s", error.message);
            return 1;
        }
        best = best == 0 || seconds < best ? seconds : best;
    }
    printf("%.9f\n", best);
    return 0;
}

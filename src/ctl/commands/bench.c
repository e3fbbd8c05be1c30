/* weightfsctl bench: times whole loads, in turns with the link, and verifies the first and last. */
#include <string.h>

#include "backend/cuda/gpu.h"
#include "base/clock.h"
#include "ctl/command.h"
#include "ctl/commands/page_cache.h"
#include "ctl/output.h"
#include "os/pages.h"

/* What is compared at a time: enough for four reading threads. */
#define WINDOW (256 * WFS_MIB)
/* Written over the destination before each load. Not zero, which the gaps must become. */
#define POISON 0xA5
#define GIGA 1e9

typedef struct bench {
    const wfs_arguments *arguments;
    const char *device;
    char gpu_name[128];
    wfs_checkpoint *checkpoint;
    wfs_checkpoint *reference; /* reads through the page cache, and so fills it */
    uint64_t size;
    wfs_gpu_block block;
    char *host;      /* the destination on "cpu" */
    double *seconds; /* the first load, then each run */
    double cached;   /* the least part of the files that was cached before a run */
    double *links;   /* the link's bytes a second after each of those; 0 on "cpu" */
    bool untimed;    /* the GPU has no clock, so it is not real hardware */
} bench;

static void bench_clear(bench *self)
{
    wfs_checkpoint_close(self->checkpoint);
    wfs_checkpoint_close(self->reference);
    wfs_gpu_block_clear(&self->block);
    wfs_pages_free(self->host, self->size);
    free(self->seconds);
    free(self->links);
}

static int open_checkpoints(bench *self, wfs_error *error)
{
    const char *path = self->arguments->paths[0];
    WFS_AUTOPTR(wfs_engine) buffered = wfs_engine_new("io=buffered", error);
    if (!buffered ||
        !(self->checkpoint = wfs_checkpoint_open(self->arguments->engine, path, error)) ||
        !(self->reference = wfs_checkpoint_open(buffered, path, error)))
        return -EIO;
    self->size = wfs_checkpoint_layout_size(self->checkpoint);
    return self->size
               ? 0
               : wfs_fail(error, EINVAL, "%s: it holds no bytes to load", self->arguments->shown);
}

static int allocate(bench *self, wfs_error *error)
{
    wfs_device device;
    WFS_TRY(wfs_device_parse(self->device, &device, error));
    self->seconds = calloc(self->arguments->runs + 1, sizeof(*self->seconds));
    self->links = calloc(self->arguments->runs + 1, sizeof(*self->links));
    if (!self->seconds || !self->links)
        return wfs_fail_memory(error);
    if (device.type == WFS_DEVICE_CPU) {
        self->host = wfs_pages_new(self->size);
        return self->host ? 0 : wfs_fail_memory(error);
    }
    WFS_TRY(wfs_gpu_model(&device, self->gpu_name, sizeof(self->gpu_name), error));
    return wfs_gpu_allocate(&device, self->size, &self->block, error);
}

static int compare(const bench *self, const char *found, const wfs_piece *expected,
                   wfs_error *error)
{
    if (memcmp(found, expected->to, expected->length) == 0)
        return 0;
    uint64_t at = 0;
    while (found[at] == ((const char *)expected->to)[at])
        at++;
    return wfs_fail(error, EIO, "%s: byte %ju of the copy on %s differs from the source",
                    self->checkpoint->location.path, (uintmax_t)(expected->offset + at),
                    self->device);
}

static int verify(const bench *self, wfs_error *error)
{
    uint64_t window = wfs_min(WINDOW, self->size);
    WFS_AUTOFREE char *expected = malloc(window);
    WFS_AUTOFREE char *found = malloc(window);
    if (!expected || !found)
        return wfs_fail_memory(error);
    for (uint64_t at = 0; at < self->size; at += window) {
        wfs_piece piece = {WFS_LAYOUT, at, wfs_min(window, self->size - at), expected};
        WFS_TRY(wfs_copy_to_host(self->reference, &piece, 1, NULL, NULL, error));
        if (!self->host)
            WFS_TRY(wfs_gpu_read(&self->block, at, found, piece.length, error));
        WFS_TRY(compare(self, self->host ? self->host + at : found, &piece, error));
    }
    return 0;
}

static int prepare_cache(bench *self, unsigned run, wfs_error *error)
{
    const wfs_manifest *files = wfs_checkpoint_readable(self->reference, error);
    if (!files)
        return -EIO;
    /* A manifest made from a mount's tensor files has no format. */
    if (self->arguments->cold && !files->format)
        return wfs_fail(error, ENOTSUP, "%s: --cold needs its source, which is out of reach",
                        self->reference->location.path);
    if (self->arguments->cold)
        WFS_TRY(wfs_drop_cached(files, error));
    double part;
    WFS_TRY(wfs_cached_part(files, &part, error));
    if (run == 1 || part < self->cached)
        self->cached = part;
    return 0;
}

static int load_once(bench *self, unsigned run, wfs_error *error)
{
    if (self->host)
        memset(self->host, POISON, self->size);
    else
        WFS_TRY(wfs_gpu_set(&self->block, POISON, error));
    WFS_TRY(prepare_cache(self, run, error));
    wfs_piece whole = {WFS_LAYOUT, 0, self->size,
                       self->host ? self->host : wfs_pointer(self->block.address)};
    double start = wfs_now();
    if (self->host)
        WFS_TRY(wfs_copy_to_host(self->checkpoint, &whole, 1, NULL, NULL, error));
    else
        WFS_TRY(wfs_copy_to_gpu(self->checkpoint, &whole, 1, NULL, NULL, error));
    self->seconds[run] = wfs_now() - start;
    /* Verifying takes many times as long as a load. */
    if (run == 0 || run == self->arguments->runs)
        WFS_TRY(verify(self, error));
    if (self->host)
        return 0;
    /* On a shared host the link's speed moves from one second to the next. */
    int result = wfs_gpu_link_speed(&self->block, &self->links[run], error);
    self->untimed = result == -ENOTSUP;
    return self->untimed ? 0 : result;
}

static int compare_figures(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Of the runs after the first load, which it sorts. */
static double median(const bench *self, double *figures)
{
    unsigned count = self->arguments->runs;
    double *runs = figures + 1;
    qsort(runs, count, sizeof(*runs), compare_figures);
    return (runs[(count - 1) / 2] + runs[count / 2]) / 2;
}

static void add_json_figures(wfs_json *json, bench *self)
{
    wfs_json_rounded(json, "cached", self->cached, 3);
    wfs_json_rounded(json, "first_seconds", self->seconds[0], 6);
    wfs_json_array(json, "seconds");
    for (unsigned run = 1; run <= self->arguments->runs; run++)
        wfs_json_rounded(json, NULL, self->seconds[run], 6);
    wfs_json_end(json);
    double seconds = median(self, self->seconds);
    double speed = (double)self->size / seconds;
    wfs_json_rounded(json, "median_seconds", seconds, 6);
    wfs_json_rounded(json, "bytes_per_second", speed, 0);
    if (self->host)
        return;
    double link = median(self, self->links);
    wfs_json_rounded(json, "link_bytes_per_second", link, 0);
    wfs_json_rounded(json, "ratio", speed / link, 4);
}

static void add_json(wfs_text *out, bench *self)
{
    wfs_json json = {out};
    wfs_json_object(&json, NULL);
    wfs_json_string(&json, "path", self->checkpoint->location.path);
    wfs_json_string(&json, "device", self->device);
    wfs_json_string(&json, "gpu", self->host ? NULL : self->gpu_name);
    wfs_json_number(&json, "size", self->size);
    wfs_json_number(&json, "tensors", wfs_checkpoint_count(self->checkpoint));
    wfs_json_string(&json, "copied_by", "process");
    wfs_json_bool(&json, "verified", true);
    if (!self->untimed)
        add_json_figures(&json, self);
    wfs_json_finish(&json);
}

static void add_text_figures(wfs_text *out, bench *self)
{
    double size = (double)self->size;
    double speed = size / median(self, self->seconds);
    wfs_text_printf(out, "first load  %7.2f GB/s  %.3f s\n", size / self->seconds[0] / GIGA,
                    self->seconds[0]);
    wfs_text_printf(out, "median      %7.2f GB/s  %.3f s  (of %u; %.0f%% cached)\n", speed / GIGA,
                    median(self, self->seconds), self->arguments->runs, self->cached * 100);
    if (!self->host)
        wfs_text_printf(out, "link        %7.2f GB/s\nratio       %7.2f\n",
                        median(self, self->links) / GIGA, speed / median(self, self->links));
}

static void add_text(wfs_text *out, bench *self)
{
    wfs_text_safe(out, self->checkpoint->location.path);
    wfs_text_printf(out, ": %s to %s%s", WFS_SIZE(self->size), self->device,
                    self->host ? "" : ", ");
    wfs_text_safe(out, self->gpu_name);
    wfs_text_puts(out, "\nverified every byte of the first load and the last\n");
    if (self->untimed)
        wfs_text_puts(out, "no figures: this GPU has no clock to measure its link by\n");
    else
        add_text_figures(out, self);
}

static int run_bench(const wfs_arguments *arguments, wfs_error *error)
{
    WFS_AUTO(bench) self = {arguments, arguments->device ? arguments->device : WFS_DEFAULT_DEVICE};
    if (arguments->cold && wfs_is_url(arguments->paths[0]))
        return wfs_fail(
            error, ENOTSUP,
            "%s: --cold is for local files; set WEIGHTFS_CACHE_LIMIT=0 to time the network",
            arguments->shown);
    WFS_TRY(open_checkpoints(&self, error));
    WFS_TRY(allocate(&self, error));
    for (unsigned run = 0; run <= arguments->runs; run++)
        WFS_TRY(load_once(&self, run, error));
    WFS_AUTO(wfs_text) out = {0};
    if (arguments->json)
        add_json(&out, &self);
    else
        add_text(&out, &self);
    return wfs_print(&out, error);
}

const wfs_command wfs_command_bench = {
    .name = "bench",
    .words = "PATH",
    .least = 1,
    .most = 1,
    .expects = "one path",
    .summary = "load a checkpoint, verify it, and print its speed beside the link's",
    .options =
        {
            {"device", "cpu or cuda:N (default cuda:0)"},
            {"runs", "how many loads to time after the first (default 5)"},
            {"cold", "drop the files from the page cache before each load"},
            {"options", "how to copy, as in threads=8,io=direct"},
            {"json", "print JSON"},
        },
    .example = "bench --cold -o io=direct models/llama",
    .run = run_bench,
};

/* Shows a directory as a store whose files have no descriptor, and are slow or faulty on demand,
 * and compares all that weightfs makes of a checkpoint there with what it makes of the local files.
 *
 *     slowstore DIRECTORY NAME CHECK [DEVICE]
 *
 * It exits with 0 if CHECK holds for the checkpoint NAME, and else prints why not. */
#include <stdio.h>
#include <string.h>
#include <weightfs/resident.h>

#include "backend/cuda/gpu.h"
#include "base/clock.h"
#include "base/path.h"
#include "base/size.h"
#include "format/numpy/npy.h"
#include "format/safetensors/rewrite.h"
#include "lib/checkpoint.h"
#include "source/interrupt.h"

#define ROOT "slow://store"
#define GARBAGE 0xa5
/* Seconds after which a stalled read counts as never interrupted. */
#define PATIENCE 20

#define REQUIRE(condition) require((condition), #condition, __LINE__)

static wfs_error failure;

static void require(bool holds, const char *condition, int line)
{
    if (holds)
        return;
    fprintf(stderr, "line %d: %s does not hold; the last error: %s\n", line, condition,
            failure.message);
    _exit(1);
}

/* How the store behaves, and what it has seen. */
static struct {
    const char *directory;
    atomic_long calls;
    atomic_long first_fault; /* the call that fails, counted from 1; or 0 */
    atomic_bool stays_faulty;
    atomic_bool stalls; /* a read waits to be interrupted */
    atomic_bool is_replaced;
    atomic_int delay_ms;
    atomic_int reading;
    atomic_bool has_overlapped;
    _Atomic uint64_t announced;
} world;

static int take_call(const char *path, wfs_error *error)
{
    long number = ++world.calls;
    bool is_past = world.stays_faulty && world.first_fault && number > world.first_fault;
    if (number == world.first_fault || is_past)
        return wfs_fail(error, EIO, "%s: the store has failed", path);
    return 0;
}

static int check_file(void *self, wfs_error *error)
{
    return world.is_replaced ? wfs_fail(error, ESTALE, "the file was replaced") : 0;
}

static int wait_for_answer(const char *path, wfs_error *error)
{
    if (world.reading++)
        world.has_overlapped = true;
    if (world.delay_ms)
        wfs_sleep(world.delay_ms / 1e3);
    world.reading--;
    for (double end = wfs_now() + PATIENCE; world.stalls; wfs_sleep(WFS_INTERRUPT_PERIOD)) {
        REQUIRE(wfs_now() < end);
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, path);
    }
    return 0;
}

/* A read that fails leaves garbage, as one does whose connection is cut. */
static int read_file(void *self, uint64_t offset, struct iovec *vectors, size_t count,
                     wfs_error *error)
{
    for (size_t i = 0; i < count; i++)
        if (vectors[i].iov_len)
            memset(vectors[i].iov_base, GARBAGE, vectors[i].iov_len);
    WFS_TRY(wait_for_answer(wfs_source_path(self), error));
    WFS_TRY(take_call(wfs_source_path(self), error));
    WFS_TRY(check_file(self, error));
    return wfs_source_readv(self, offset, vectors, count, error);
}

static void announce(void *self, uint64_t offset, uint64_t length)
{
    REQUIRE(wfs_within(offset, length, wfs_source_size(self)));
    world.announced += length;
}

static void free_file(void *self)
{
    wfs_source_unref(self);
}

static const wfs_source_kind slow_file = {.has_high_latency = true,
                                          .read = read_file,
                                          .check = check_file,
                                          .free = free_file,
                                          .announce = announce};

static int list(void *self, const char *below, wfs_text *names, wfs_error *error)
{
    WFS_TRY(take_call(below, error));
    WFS_AUTOFREE char *path = wfs_path_join(world.directory, below);
    return wfs_store_list(NULL, path, names, error);
}

static int look(void *self, const char *below, wfs_file_status *status, wfs_error *error)
{
    REQUIRE(!strstr(below, ".."));
    WFS_TRY(take_call(below, error));
    *status = wfs_store_look(NULL, world.directory, below, NULL, NULL);
    status->stamp.device = WFS_NO_DEVICE;
    return status->error ? wfs_fail(error, status->error, "%s: not in the store", below) : 0;
}

static wfs_source *open_file(void *self, const char *below, const char *path,
                             const wfs_stamp *stamp, wfs_error *error)
{
    WFS_AUTOFREE char *local = wfs_path_join(world.directory, below);
    wfs_source *file = wfs_source_find(local, error);
    return file ? wfs_source_of_kind(&slow_file, file, path, stamp) : NULL;
}

static void free_nothing(void *self)
{
}

static const wfs_store_kind slow_store = {list, look, open_file, free_nothing};

static wfs_checkpoint *open_slowly(const char *name)
{
    WFS_AUTOPTR(wfs_store) store = wfs_store_new(&slow_store, NULL, ROOT);
    WFS_AUTOFREE char *path = wfs_path_join(ROOT, name);
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    if (wfs_location_find_in(&location, store, path, &failure) < 0)
        return NULL;
    return wfs_checkpoint_at(NULL, &location, &failure);
}

static wfs_checkpoint *open_locally(const char *name)
{
    WFS_AUTOFREE char *path = wfs_path_join(world.directory, name);
    wfs_checkpoint *checkpoint = wfs_checkpoint_open(NULL, path, &failure);
    REQUIRE(checkpoint && wfs_checkpoint_count(checkpoint) > 0);
    return checkpoint;
}

/* BUILT is the result of building LAYOUT, which this clears. */
static int add_layout(wfs_text *out, int built, wfs_layout *layout)
{
    int result = built;
    if (result == 0)
        result = wfs_read_ranges(layout, 0, wfs_text_extend(out, layout->length), layout->length,
                                 NULL, &failure);
    wfs_layout_clear(layout);
    return result;
}

/* The tensors' names, and the files of tensors/, npy/ and aligned/. */
static int add_views(wfs_text *out, const wfs_manifest *manifest)
{
    wfs_layout layout = {0};
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        wfs_text_printf(out, "%s %s", stored->info.name, stored->info.dtype);
        WFS_TRY(add_layout(
            out, wfs_manifest_add_piece(manifest, i, 0, stored->info.size, &layout, &failure),
            &layout));
        if (wfs_npy_serves_tensor(stored))
            WFS_TRY(add_layout(out, wfs_npy_layout(manifest, stored, &layout, &failure), &layout));
    }
    if (wfs_is_convertible(manifest) || strcmp(manifest->format, "safetensors") == 0)
        WFS_TRY(add_layout(out, wfs_rewrite_layout(manifest, 0, &layout, &failure), &layout));
    return 0;
}

static int stop(void *context, uint64_t done, uint64_t total)
{
    return 1;
}

/* Copies the whole layout to DEVICE, and appends what arrived. */
static int add_copy(wfs_text *out, wfs_checkpoint *checkpoint, const char *device,
                    wfs_progress progress)
{
    uint64_t size = wfs_checkpoint_layout_size(checkpoint);
    char *bytes = wfs_text_extend(out, size);
    if (strcmp(device, "cpu") == 0)
        return wfs_copy_to_host(checkpoint, &(wfs_piece){WFS_LAYOUT, 0, size, bytes}, 1, progress,
                                NULL, &failure);
    wfs_device gpu;
    WFS_AUTO(wfs_gpu_block) block = {0};
    REQUIRE(wfs_device_parse(device, &gpu, &failure) == 0);
    REQUIRE(wfs_gpu_allocate(&gpu, size, &block, &failure) == 0);
    wfs_piece piece = {WFS_LAYOUT, 0, size, wfs_pointer(block.address)};
    WFS_TRY(wfs_copy_to_gpu(checkpoint, &piece, 1, progress, NULL, &failure));
    return wfs_gpu_read(&block, 0, bytes, size, &failure);
}

static int add_resident(wfs_text *out, wfs_checkpoint *checkpoint, const char *device)
{
    uint64_t size = wfs_checkpoint_layout_size(checkpoint);
    wfs_lease *lease = wfs_attach(checkpoint, device, 0, NULL, NULL, &failure);
    if (!lease)
        return -failure.code;
    int result = 0;
    wfs_gpu_block block = {.address = (uintptr_t)wfs_lease_data(lease), .size = size};
    if (strcmp(device, "cpu") == 0)
        wfs_text_add(out, wfs_lease_data(lease), size);
    else
        result = wfs_gpu_read(&block, 0, wfs_text_extend(out, size), size, &failure);
    wfs_lease_release(lease);
    return result;
}

static bool are_equal(const wfs_text *a, const wfs_text *b)
{
    return !a->failed && a->length == b->length && memcmp(a->data, b->data, a->length) == 0;
}

static int add_everything(wfs_text *out, wfs_checkpoint *checkpoint, const char *device)
{
    if (!checkpoint)
        return -EIO;
    WFS_TRY(add_views(out, checkpoint->manifest));
    return add_copy(out, checkpoint, device, NULL);
}

static void check_bytes(const char *name, const char *device)
{
    WFS_AUTOPTR(wfs_checkpoint) local = open_locally(name);
    WFS_AUTOPTR(wfs_checkpoint) slow = open_slowly(name);
    WFS_AUTO(wfs_text) expected = {0};
    WFS_AUTO(wfs_text) found = {0};
    REQUIRE(add_everything(&expected, local, "cpu") == 0);
    REQUIRE(add_copy(&expected, local, "cpu", NULL) == 0);
    REQUIRE(add_everything(&found, slow, device) == 0);
    REQUIRE(add_resident(&found, slow, device) == 0);
    REQUIRE(are_equal(&found, &expected));
    world.is_replaced = true;
    REQUIRE(add_resident(&found, slow, device) == -ESTALE);
}

/* Fails each call of the store in turn, once and for good, until a run makes no such call. */
static void check_faults(const char *name, const char *device)
{
    WFS_AUTOPTR(wfs_checkpoint) local = open_locally(name);
    WFS_AUTO(wfs_text) expected = {0};
    REQUIRE(add_everything(&expected, local, "cpu") == 0);
    size_t errors = 0;
    for (long run = 0; !run || world.calls >= world.first_fault; run++) {
        world.calls = 0;
        world.first_fault = 1 + run / 2;
        world.stays_faulty = run % 2;
        failure.message[0] = '\0';
        WFS_AUTO(wfs_text) found = {0};
        WFS_AUTOPTR(wfs_checkpoint) slow = open_slowly(name);
        if (add_everything(&found, slow, device) < 0) {
            REQUIRE(world.calls >= world.first_fault && failure.message[0]);
            errors++;
        } else if (!are_equal(&found, &expected)) {
            fprintf(stderr, "wrong bytes and no error when call %ld fails\n", world.first_fault);
            _exit(1);
        }
    }
    REQUIRE(errors > 0);
}

/* For a checkpoint of several plain shards and many megabytes. */
static void check_waiting(const char *name, const char *device)
{
    world.delay_ms = 10;
    WFS_AUTOPTR(wfs_checkpoint) slow = open_slowly(name);
    REQUIRE(slow && world.has_overlapped);
    uint64_t size = 0;
    for (size_t i = 0; i < wfs_checkpoint_count(slow); i++)
        size += wfs_checkpoint_tensor(slow, i)->size;
    WFS_AUTO(wfs_text) found = {0};
    world.has_overlapped = false;
    world.delay_ms = 50;
    REQUIRE(add_copy(&found, slow, device, NULL) == 0);
    REQUIRE(world.announced == size && world.has_overlapped);
    world.first_fault = world.calls + 2;
    REQUIRE(add_copy(&found, slow, device, NULL) == -EIO);
    world.first_fault = world.calls + 2;
    REQUIRE(add_resident(&found, slow, device) == -EIO);
    world.stalls = true;
    REQUIRE(add_copy(&found, slow, device, stop) == -ECANCELED);
}

static void check_refusal(const char *name)
{
    WFS_AUTOPTR(wfs_checkpoint) local = open_locally(name);
    WFS_AUTOPTR(wfs_checkpoint) slow = open_slowly(name);
    REQUIRE(!slow);
    puts(failure.message);
}

int main(int count, char **arguments)
{
    REQUIRE(count == 4 || count == 5);
    world.directory = arguments[1];
    const char *name = arguments[2];
    const char *check = arguments[3];
    const char *device = count == 5 ? arguments[4] : "cpu";
    if (strcmp(check, "bytes") == 0)
        check_bytes(name, device);
    else if (strcmp(check, "faults") == 0)
        check_faults(name, device);
    else if (strcmp(check, "waiting") == 0)
        check_waiting(name, device);
    else if (strcmp(check, "refusal") == 0)
        check_refusal(name);
    else
        return 2;
    return 0;
}

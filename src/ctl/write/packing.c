#include "ctl/write/packing.h"

#include <fcntl.h>
#include <nettle/sha2.h>
#include <nettle/umac.h>
#include <string.h>

#include "decode/packed/packed.h"

/* Blocks in one job. */
#define WINDOW 16

typedef struct packing {
    const wfs_manifest *manifest;
    wfs_source *original;
    const wfs_output *output;
    uint8_t (*hashes)[UMAC64_DIGEST_SIZE]; /* of each block of the original */
    wfs_extent unpacked;
    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t has_turned;
    uint64_t turn; /* the window that is placed next */
    uint64_t end;
} packing;

typedef struct comparison {
    wfs_source *original;
    wfs_source *written;
    wfs_extent content; /* of the written file */
} comparison;

typedef struct room {
    uint8_t bytes[WFS_BLOCK];
    uint8_t blocks[WINDOW * WFS_BLOCK_ROOM];
} room;

static const struct {
    wfs_dtype dtype;
    wfs_block_kind kind;
} kinds[] = {
    {WFS_DTYPE_BF16, {2, 0}},        {WFS_DTYPE_F32, {4, 0}},         {WFS_DTYPE_F16, {2, 3}},
    {WFS_DTYPE_F8_E4M3, {1, 4}},     {WFS_DTYPE_F8_E4M3FNUZ, {1, 4}}, {WFS_DTYPE_F8_E5M2, {1, 3}},
    {WFS_DTYPE_F8_E5M2FNUZ, {1, 3}},
};

/* The kind that most of the floats in a block have. */
static wfs_block_kind kind_at(const wfs_manifest *manifest, uint64_t start)
{
    const wfs_manifest_tensor *tensors = manifest->tensors;
    uint64_t shares[WFS_COUNT(kinds)][sizeof(float)] = {0};
    uint64_t most = 0;
    wfs_block_kind chosen = {0};
    size_t next = WFS_BISECT(i, manifest->tensor_count, tensors[i].source_offset > start);
    for (size_t i = wfs_sub_sat(next, 1);
         i < manifest->tensor_count && tensors[i].source_offset < start + WFS_BLOCK; i++) {
        uint64_t from = tensors[i].source_offset;
        for (size_t k = 0; k < WFS_COUNT(kinds); k++) {
            if (kinds[k].dtype != tensors[i].dtype)
                continue;
            wfs_block_kind kind = kinds[k].kind;
            kind.lead = (uint8_t)(from % kind.width);
            shares[k][kind.lead] += wfs_sub_sat(
                wfs_min(from + tensors[i].info.size, start + WFS_BLOCK), wfs_max(from, start));
            chosen = shares[k][kind.lead] > most ? kind : chosen;
            most = wfs_max(most, shares[k][kind.lead]);
        }
    }
    return chosen;
}

/* SHA-256 of all the bytes would take more than half as long as the rest of packing, and UMAC
 * takes an eighth of that. Its key is no secret, so it guards against accidents alone. */
static int hash_window(void *context, uint64_t window, void *scratch, uint64_t *done,
                       wfs_error *error)
{
    const packing *p = context;
    room *r = scratch;
    uint64_t size = wfs_source_size(p->original);
    struct umac64_ctx umac;
    umac64_set_key(&umac, (const uint8_t[UMAC_KEY_SIZE]){0});
    for (uint64_t number = window * WINDOW;
         number < wfs_min((window + 1) * WINDOW, wfs_packed_blocks(size)); number++) {
        size_t length = wfs_min(size - number * WFS_BLOCK, WFS_BLOCK);
        WFS_TRY(wfs_source_read(p->original, number * WFS_BLOCK, r->bytes, length, error));
        umac64_set_nonce(&umac, sizeof(uint64_t), (const uint8_t[sizeof(uint64_t)]){0});
        umac64_update(&umac, length, r->bytes);
        umac64_digest(&umac, UMAC64_DIGEST_SIZE, p->hashes[number]);
        *done += length;
    }
    return 0;
}

static int run(wfs_jobs *jobs, __typeof__(jobs->run) job, void *context, uint64_t size,
               wfs_error *error)
{
    jobs->run = job;
    jobs->context = context;
    jobs->scratch_size = sizeof(room);
    int result = wfs_jobs_run(jobs, wfs_divide_up(wfs_packed_blocks(size), WINDOW), error);
    jobs->context = NULL;
    return result;
}

static int make_head(packing *p, wfs_jobs *jobs, wfs_packed_head *head, wfs_error *error)
{
    uint64_t size = wfs_source_size(p->original);
    WFS_AUTOFREE void *hashes = calloc(wfs_packed_blocks(size), UMAC64_DIGEST_SIZE);
    if (!hashes)
        return wfs_fail_memory(error);
    p->hashes = hashes;
    WFS_TRY(run(jobs, hash_window, p, size, error));
    struct sha256_ctx sha;
    uint8_t digest[WFS_PACKED_DIGEST_SIZE];
    sha256_init(&sha);
    sha256_update(&sha, sizeof(size), (const uint8_t *)&size);
    sha256_update(&sha, wfs_packed_blocks(size) * UMAC64_DIGEST_SIZE, hashes);
    sha256_digest(&sha, sizeof(digest), digest);
    *head = wfs_packed_head_new(size, digest);
    return 0;
}

/* Jobs start in order, so the wait is short. Each must take its turn, even after a failure. */
static uint64_t place(packing *p, uint64_t window, size_t size)
{
    WFS_LOCK(&p->lock);
    while (p->turn != window)
        pthread_cond_wait(&p->has_turned, &p->lock);
    p->turn++;
    p->end += size;
    pthread_cond_broadcast(&p->has_turned);
    return p->end - size;
}

static int pack_window(void *context, uint64_t window, void *scratch, uint64_t *done,
                       wfs_error *error)
{
    packing *p = context;
    room *r = scratch;
    uint64_t offsets[WINDOW];
    size_t count = 0;
    size_t size = 0;
    int result = 0;
    for (uint64_t at = window * WINDOW * WFS_BLOCK;
         result == 0 && count < WINDOW && at < wfs_source_size(p->original); at += WFS_BLOCK) {
        size_t length = wfs_min(wfs_source_size(p->original) - at, WFS_BLOCK);
        result = wfs_source_read(p->original, at, r->bytes, length, error);
        offsets[count++] = size;
        size += wfs_block_pack(r->bytes, length, kind_at(p->manifest, at),
                               wfs_packed_seed(&p->unpacked, at / WFS_BLOCK), r->blocks + size);
        *done += length;
    }
    uint64_t start = place(p, window, size);
    WFS_TRY(result);
    for (size_t i = 0; i < count; i++)
        offsets[i] += start;
    WFS_TRY(wfs_output_write(p->output, wfs_packed_entry(&p->unpacked, window * WINDOW), offsets,
                             count * sizeof(*offsets), error));
    return wfs_output_write(p->output, start, r->blocks, size, error);
}

int wfs_pack_file(wfs_source *original, const wfs_manifest *manifest, const wfs_output *output,
                  wfs_jobs *jobs, wfs_error *error)
{
    packing p = {manifest, original, output, .lock = PTHREAD_MUTEX_INITIALIZER,
                 PTHREAD_COND_INITIALIZER};
    wfs_packed_head head;
    WFS_TRY(make_head(&p, jobs, &head, error));
    WFS_TRY(wfs_output_write(output, 0, &head, sizeof(head), error));
    p.unpacked = wfs_packed_original(&head);
    uint64_t last = wfs_packed_entry(&p.unpacked, wfs_packed_blocks(head.size));
    p.end = last + sizeof(p.end);
    wfs_source_announce(original, 0, head.size);
    WFS_TRY(run(jobs, pack_window, &p, head.size, error));
    return wfs_output_write(output, last, &p.end, sizeof(p.end), error);
}

static int fail_differs(const comparison *c, wfs_error *error)
{
    return wfs_fail(error, EIO, "%s: what was read back differs from %s",
                    wfs_source_path(c->written), wfs_source_path(c->original));
}

static int compare_window(void *context, uint64_t window, void *scratch, uint64_t *done,
                          wfs_error *error)
{
    const comparison *c = context;
    room *r = scratch;
    uint64_t start = window * WINDOW * WFS_BLOCK;
    *done = wfs_min(c->content.size - start, (uint64_t)WINDOW * WFS_BLOCK);
    WFS_TRY(wfs_extent_read(&c->content, c->written, start, r->blocks, *done, error));
    for (size_t at = 0; at < *done; at += WFS_BLOCK) {
        size_t length = wfs_min(*done - at, WFS_BLOCK);
        WFS_TRY(wfs_source_read(c->original, start + at, r->bytes, length, error));
        if (memcmp(r->bytes, r->blocks + at, length) != 0)
            return fail_differs(c, error);
    }
    return 0;
}

int wfs_read_back(const wfs_output *output, bool is_packed, wfs_source *original, wfs_jobs *jobs,
                  wfs_error *error)
{
    if (fdatasync(output->fd) < 0)
        return wfs_fail(error, errno, "%s: %m", output->path);
    posix_fadvise(output->fd, 0, 0, POSIX_FADV_DONTNEED);
    posix_fadvise(output->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    WFS_AUTOPTR(wfs_source) written = wfs_output_source(output, error);
    if (!written)
        return wfs_fail_with(error, error);
    comparison c = {original, written, {.size = wfs_source_size(written)}};
    if (is_packed)
        WFS_TRY(wfs_packed_open(written, &c.content, error));
    if (c.content.size != wfs_source_size(original))
        return fail_differs(&c, error);
    wfs_source_announce(original, 0, c.content.size);
    return run(jobs, compare_window, &c, c.content.size, error);
}

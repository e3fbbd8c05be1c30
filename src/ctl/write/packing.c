#include "ctl/write/packing.h"

#include <fcntl.h>
#include <nettle/sha2.h>
#include <string.h>

#include "format/safetensors/based.h"

/* Blocks in one job. */
#define WINDOW 16

/* A difference must save more than the file that names its base could take. */
#define LEAST_SAVING PATH_MAX

typedef struct packing {
    const wfs_manifest *manifest;
    wfs_source *original;
    const wfs_output *output; /* NULL while the blocks are only measured */
    uint64_t *tags;           /* of each block of the original */
    wfs_difference cuts;      /* without a base, the whole file is one segment */
    wfs_layout base;          /* its tensors, where the original has those of their names */
    atomic_bool *is_used;     /* for each segment, whether a block has used the base */
    pthread_mutex_t lock;     /* guards what follows */
    pthread_cond_t has_turned;
    uint64_t turn; /* the window that is placed next */
    uint64_t end;
} packing;

typedef struct comparison {
    wfs_source *original;
    wfs_source *written;
    wfs_layout content; /* of the written file */
} comparison;

typedef struct room {
    uint8_t bytes[WFS_BLOCK];
    uint8_t base[WFS_BLOCK];
    uint8_t spare[WFS_BLOCK_ROOM];
    uint8_t blocks[WINDOW * WFS_BLOCK_ROOM];
} room;

static void packing_clear(packing *p)
{
    free(p->tags);
    wfs_difference_clear(&p->cuts);
    wfs_layout_clear(&p->base);
    free(p->is_used);
}

static void comparison_clear(comparison *c)
{
    wfs_layout_clear(&c->content);
}

static const struct {
    wfs_dtype dtype;
    wfs_block_kind kind;
} kinds[] = {
    {WFS_DTYPE_BF16, {2, 0}},        {WFS_DTYPE_F32, {4, 0}},         {WFS_DTYPE_F16, {2, 3}},
    {WFS_DTYPE_F8_E4M3, {1, 4}},     {WFS_DTYPE_F8_E4M3FNUZ, {1, 4}}, {WFS_DTYPE_F8_E5M2, {1, 3}},
    {WFS_DTYPE_F8_E5M2FNUZ, {1, 3}},
};

/* The kind that most of the floats in a block have. */
static wfs_block_kind kind_at(const wfs_manifest *manifest, uint64_t start, uint64_t end)
{
    const wfs_manifest_tensor *tensors = manifest->tensors;
    uint64_t shares[WFS_COUNT(kinds)][sizeof(float)] = {0};
    uint64_t most = 0;
    wfs_block_kind chosen = {0};
    size_t next = WFS_BISECT(i, manifest->tensor_count, tensors[i].source_offset > start);
    for (size_t i = wfs_sub_sat(next, 1);
         i < manifest->tensor_count && tensors[i].source_offset < end; i++) {
        uint64_t from = tensors[i].source_offset;
        for (size_t k = 0; k < WFS_COUNT(kinds); k++) {
            if (kinds[k].dtype != tensors[i].dtype)
                continue;
            wfs_block_kind kind = kinds[k].kind;
            kind.lead = (uint8_t)((from - start) % kind.width);
            shares[k][kind.lead] +=
                wfs_sub_sat(wfs_min(from + tensors[i].info.size, end), wfs_max(from, start));
            chosen = shares[k][kind.lead] > most ? kind : chosen;
            most = wfs_max(most, shares[k][kind.lead]);
        }
    }
    return chosen;
}

/* SHA-256 of all the bytes would take more than half as long as the rest of packing. */
static int hash_window(void *context, uint64_t window, void *scratch, uint64_t *done,
                       wfs_error *error)
{
    const packing *p = context;
    room *r = scratch;
    uint64_t size = wfs_source_size(p->original);
    for (uint64_t number = window * WINDOW;
         number < wfs_min((window + 1) * WINDOW, wfs_packed_blocks(size)); number++) {
        size_t length = wfs_min(size - number * WFS_BLOCK, WFS_BLOCK);
        WFS_TRY(wfs_source_read(p->original, number * WFS_BLOCK, r->bytes, length, error));
        p->tags[number] = wfs_block_tag(r->bytes, length);
        *done += length;
    }
    return 0;
}

static int run(wfs_jobs *jobs, __typeof__(jobs->run) job, void *context, uint64_t blocks,
               wfs_error *error)
{
    jobs->run = job;
    jobs->context = context;
    jobs->scratch_size = sizeof(room);
    int result = wfs_jobs_run(jobs, wfs_divide_up(blocks, WINDOW), error);
    jobs->context = NULL;
    return result;
}

static int make_digest(packing *p, wfs_jobs *jobs, uint8_t *digest, wfs_error *error)
{
    uint64_t size = wfs_source_size(p->original);
    if (!(p->tags = calloc(wfs_packed_blocks(size), sizeof(*p->tags))))
        return wfs_fail_memory(error);
    WFS_TRY(run(jobs, hash_window, p, wfs_packed_blocks(size), error));
    struct sha256_ctx sha;
    sha256_init(&sha);
    sha256_update(&sha, sizeof(size), (const uint8_t *)&size);
    sha256_update(&sha, wfs_packed_blocks(size) * sizeof(*p->tags), (const uint8_t *)p->tags);
    sha256_digest(&sha, WFS_PACKED_DIGEST_SIZE, digest);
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

/* Adds block NUMBER to the SIZE bytes that the room has, and its share of the original to DONE. */
static int pack_block(const packing *p, uint64_t number, room *r, size_t *size, uint64_t *done,
                      wfs_error *error)
{
    const wfs_segment *segments = p->cuts.segments;
    size_t which = WFS_BISECT(i, p->cuts.count, segments[i].first_block > number) - 1;
    uint64_t skip = (number - segments[which].first_block) * WFS_BLOCK;
    uint64_t at = segments[which].start + skip;
    size_t length = wfs_min(segments[which].size - skip, WFS_BLOCK);
    wfs_block_kind kind = kind_at(p->manifest, at, at + length);
    uint64_t seed = p->cuts.salt + number + 1;
    uint8_t *block = r->blocks + *size;
    WFS_TRY(wfs_source_read(p->original, at, r->bytes, length, error));
    *done += length;
    if (!segments[which].uses_base) {
        *size += wfs_block_pack(r->bytes, length, kind, seed, block);
        return 0;
    }
    WFS_TRY(wfs_read_ranges(&p->base, at, r->base, length, NULL, error));
    *size += wfs_block_pack_against(r->bytes, r->base, length, wfs_max(kind.width, 1), kind, seed,
                                    block, r->spare);
    if (wfs_block_is_changes(block))
        p->is_used[which] = true;
    return 0;
}

static int pack_window(void *context, uint64_t window, void *scratch, uint64_t *done,
                       wfs_error *error)
{
    packing *p = context;
    room *r = scratch;
    uint64_t offsets[WINDOW];
    uint64_t first = window * WINDOW;
    size_t count = 0;
    size_t size = 0;
    int result = 0;
    for (; result == 0 && count < WINDOW && first + count < p->cuts.blocks; count++) {
        offsets[count] = size;
        result = pack_block(p, first + count, r, &size, done, error);
    }
    uint64_t start = place(p, window, size);
    if (result < 0 || !p->output)
        return result;
    for (size_t i = 0; i < count; i++)
        offsets[i] += start;
    WFS_TRY(wfs_output_write(p->output, p->cuts.table + first * sizeof(*offsets), offsets,
                             count * sizeof(*offsets), error));
    return wfs_output_write(p->output, start, r->blocks, size, error);
}

/* Makes the file that the cuts call for, and leaves its size in `end`. With one segment, which is
 * the whole, it is no difference. */
static int pack(packing *p, const uint8_t *digest, wfs_jobs *jobs, wfs_error *error)
{
    wfs_difference *cuts = &p->cuts;
    bool is_difference = cuts->count > 1;
    wfs_packed_head head =
        wfs_packed_head_new(cuts->size, is_difference ? WFS_PACKED_DIFFERENCE : 0, digest);
    WFS_AUTO(wfs_text) start = {0};
    if (is_difference) {
        wfs_difference_start(cuts, &head, &start);
    } else {
        wfs_text_add(&start, (const char *)&head, sizeof(head));
        cuts->salt = wfs_packed_original(&head).crc;
        cuts->table = sizeof(head);
    }
    if (start.failed)
        return wfs_fail_memory(error);
    uint64_t last = cuts->table + cuts->blocks * sizeof(p->end);
    p->turn = 0;
    p->end = last + sizeof(p->end);
    wfs_source_announce(p->original, 0, cuts->size);
    WFS_TRY(run(jobs, pack_window, p, cuts->blocks, error));
    if (!p->output)
        return 0;
    WFS_TRY(wfs_output_write(p->output, 0, start.data, start.length, error));
    return wfs_output_write(p->output, last, &p->end, sizeof(p->end), error);
}

static int cut_at_tensors(packing *p, const wfs_manifest *base, wfs_error *error)
{
    wfs_difference *cuts = &p->cuts;
    uint64_t header;
    WFS_TRY(wfs_source_read(p->original, 0, &header, sizeof(header), error));
    WFS_TRY(wfs_difference_add(cuts, sizeof(header) + header, false, error));
    for (size_t i = 0; i < p->manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &p->manifest->tensors[i];
        const wfs_manifest_tensor *found = wfs_base_find(base, stored);
        uint64_t size = stored->info.size;
        if (!size)
            continue;
        WFS_TRY(wfs_difference_add(cuts, stored->source_offset - cuts->size, false, error));
        WFS_TRY(wfs_difference_add(cuts, size, found != NULL, error));
        if (found)
            WFS_TRY(
                wfs_manifest_place(base, found, 0, size, &p->base, stored->source_offset, error));
    }
    WFS_TRY(wfs_difference_add(cuts, wfs_source_size(p->original) - cuts->size, false, error));
    if (!(p->is_used = calloc(cuts->count, sizeof(*p->is_used))))
        return wfs_fail_memory(error);
    return wfs_layout_hold(&p->base, error);
}

/* Sets IS_SMALLER to whether the difference that the cuts call for is worth its base. The segments
 * that turn out not to need the base are marked so, which spares their readers the fetching of it.
 */
static int weigh(packing *p, const uint8_t *digest, wfs_jobs *jobs, bool *is_smaller,
                 wfs_error *error)
{
    uint64_t size = p->cuts.size;
    bool is_used = false;
    jobs->total += size;
    WFS_TRY(pack(p, digest, jobs, error));
    for (size_t i = 0; i < p->cuts.count; i++)
        is_used |= p->cuts.segments[i].uses_base = p->is_used[i];
    *is_smaller = is_used;
    if (!is_used || p->end + LEAST_SAVING < size / WFS_LEAST_SHARE)
        return 0;
    WFS_AUTO(packing) plain = {p->manifest, p->original, .lock = PTHREAD_MUTEX_INITIALIZER,
                               PTHREAD_COND_INITIALIZER};
    jobs->total += size;
    WFS_TRY(wfs_difference_add(&plain.cuts, size, false, error));
    WFS_TRY(pack(&plain, digest, jobs, error));
    *is_smaller = p->end + LEAST_SAVING < plain.end;
    return 0;
}

int wfs_pack_file(wfs_source *original, const wfs_manifest *manifest, const wfs_manifest **base,
                  const wfs_output *output, wfs_jobs *jobs, wfs_error *error)
{
    WFS_AUTO(packing) p = {manifest, original, .lock = PTHREAD_MUTEX_INITIALIZER,
                           PTHREAD_COND_INITIALIZER};
    uint8_t digest[WFS_PACKED_DIGEST_SIZE];
    bool is_smaller = false;
    WFS_TRY(make_digest(&p, jobs, digest, error));
    if (*base)
        WFS_TRY(cut_at_tensors(&p, *base, error));
    if (p.base.range_count)
        WFS_TRY(weigh(&p, digest, jobs, &is_smaller, error));
    if (!is_smaller) {
        *base = NULL;
        wfs_difference_clear(&p.cuts);
        WFS_TRY(wfs_difference_add(&p.cuts, wfs_source_size(original), false, error));
    }
    p.output = output;
    return pack(&p, digest, jobs, error);
}

int wfs_content_layout(wfs_source *source, const wfs_extent *content,
                       const wfs_manifest *difference, wfs_layout *layout, wfs_error *error)
{
    if (difference)
        return wfs_manifest_place(difference, &difference->original, 0,
                                  difference->original.info.size, layout, 0, error);
    wfs_decoder decoder = wfs_decoder_new(*content, WFS_DTYPE_UNKNOWN);
    return wfs_layout_add(layout, 0, source, wfs_extent_is_plain(content) ? NULL : &decoder, 0,
                          content->size, error);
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
    *done = wfs_min(c->content.length - start, (uint64_t)WINDOW * WFS_BLOCK);
    WFS_TRY(wfs_read_ranges(&c->content, start, r->blocks, *done, NULL, error));
    for (size_t at = 0; at < *done; at += WFS_BLOCK) {
        size_t length = wfs_min(*done - at, WFS_BLOCK);
        WFS_TRY(wfs_source_read(c->original, start + at, r->bytes, length, error));
        if (memcmp(r->bytes, r->blocks + at, length) != 0)
            return fail_differs(c, error);
    }
    return 0;
}

int wfs_read_back(const wfs_output *output, bool is_packed, const wfs_manifest *base,
                  wfs_source *original, wfs_jobs *jobs, wfs_error *error)
{
    if (fdatasync(output->fd) < 0)
        return wfs_fail(error, errno, "%s: %m", output->path);
    posix_fadvise(output->fd, 0, 0, POSIX_FADV_DONTNEED);
    posix_fadvise(output->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    WFS_AUTOPTR(wfs_source) written = wfs_output_source(output, error);
    if (!written)
        return wfs_fail_with(error, error);
    WFS_AUTO(comparison) c = {original, written};
    WFS_AUTOPTR(wfs_manifest) difference = NULL;
    wfs_extent content = {.size = wfs_source_size(written)};
    if (base && !(difference = wfs_difference_parse(written, base, error)))
        return wfs_fail_with(error, error);
    if (is_packed && !base)
        WFS_TRY(wfs_packed_open(written, &content, error));
    WFS_TRY(wfs_content_layout(written, &content, difference, &c.content, error));
    if (c.content.length != wfs_source_size(original))
        return fail_differs(&c, error);
    WFS_TRY(wfs_layout_hold(&c.content, error));
    wfs_source_announce(original, 0, c.content.length);
    return run(jobs, compare_window, &c, wfs_packed_blocks(c.content.length), error);
}

#include "ctl/write/recovery.h"

#include <string.h>

#include "decode/packed/packed.h"
#include "format/reader.h"
#include "format/unfinished.h"

/* Bytes between two drawings of the progress bar. */
#define DRAW_STEP (64 * WFS_MIB)

typedef struct recovery {
    const wfs_layout *layout;
    wfs_source *source;
    const wfs_extent *content;
    const wfs_output *output;
    wfs_damage *damage;
    uint64_t next; /* where the next block starts, if that is known without the table; or 0 */
} recovery;

typedef struct buffers {
    uint8_t bytes[WFS_BLOCK];
    uint8_t block[WFS_BLOCK_ROOM];
} buffers;

void wfs_damage_clear(wfs_damage *damage)
{
    free(damage->cause);
    free(damage->lost);
    wfs_manifest_unref(damage->manifest);
}

int wfs_damage_note(wfs_damage *damage, wfs_error *error)
{
    if (error->code == ENOMEM)
        return -ENOMEM;
    if (!damage->cause && !(damage->cause = strdup(error->message)))
        return wfs_fail_memory(error);
    return 0;
}

int wfs_recovery_open(wfs_source *source, bool is_packed, wfs_extent *content, wfs_damage *damage,
                      wfs_error *error)
{
    *content = (wfs_extent){.size = wfs_source_size(source)};
    if (wfs_source_check_finished(source, error) < 0) {
        WFS_TRY(wfs_damage_note(damage, error));
        damage->is_uncertain = !is_packed;
    }
    if (!is_packed || wfs_packed_open(source, content, error) == 0)
        return 0;
    WFS_TRY(wfs_damage_note(damage, error));
    return wfs_packed_open_damaged(source, content, error);
}

/* Reads block NUMBER from START in the file, with the size that its own codes give it. */
static bool read_block_at(recovery *r, uint64_t number, uint64_t start, buffers *b)
{
    size_t length = wfs_packed_length(r->content, number);
    size_t available = wfs_min(wfs_sub_sat(wfs_source_size(r->source), start), WFS_MAX_BLOCK);
    if (!start || !available || wfs_source_read(r->source, start, b->block, available, NULL) < 0)
        return false;
    size_t size = wfs_block_measure(b->block, available, length);
    if (wfs_block_check(b->block, size, wfs_packed_seed(r->content, number), length))
        return false;
    wfs_block_unpack(b->block, length, 0, b->bytes, length);
    r->next = start + size;
    return true;
}

/* The damage may be in the table, where a page has the offsets of 32 MiB. */
static bool find_block(recovery *r, uint64_t number, uint64_t after_last, buffers *b)
{
    uint64_t listed = 0;
    uint64_t entry = wfs_packed_entry(r->content, number);
    return read_block_at(r, number, after_last, b) ||
           (wfs_source_read(r->source, entry, &listed, sizeof(listed), NULL) == 0 &&
            read_block_at(r, number, listed, b));
}

static int lose(wfs_damage *damage, uint64_t start, uint64_t end, wfs_error *error)
{
    if (damage->lost_count && damage->lost[damage->lost_count - 1].end == start)
        damage->lost[damage->lost_count - 1].end = end;
    else if (!WFS_APPEND(damage->lost, damage->lost_count, (struct wfs_lost){start, end}))
        return wfs_fail_memory(error);
    return 0;
}

/* In order, since a block may need to know where the one before it ends. */
static int recover_blocks(recovery *r, wfs_jobs *jobs, wfs_error *error)
{
    WFS_AUTOFREE buffers *b = calloc(1, sizeof(*b));
    if (!b)
        return wfs_fail_memory(error);
    for (uint64_t at = 0, length; at < r->content->size; at += length) {
        /* Each segment of a difference is a range, and starts a block. */
        const wfs_range *range = &r->layout->ranges[wfs_layout_seek(r->layout, at)];
        length = wfs_min(range->offset + range->length - at, WFS_BLOCK);
        uint64_t after_last = r->next;
        r->next = 0;
        bool is_read = wfs_read_ranges(r->layout, at, b->bytes, length, NULL, error) == 0;
        if (!is_read)
            WFS_TRY(wfs_damage_note(r->damage, error));
        if (!is_read && !wfs_extent_is_plain(r->content))
            is_read = find_block(r, at / WFS_BLOCK, after_last, b);
        if (is_read)
            WFS_TRY(wfs_output_write(r->output, at, b->bytes, length, error));
        else
            WFS_TRY(lose(r->damage, at, at + length, error));
        jobs->done += length;
        if (at % DRAW_STEP < WFS_BLOCK)
            wfs_bar_draw(&jobs->bar, jobs->done, jobs->total);
    }
    return 0;
}

/* A header that has lost any of its bytes cannot be parsed, since JSON has no zeros. */
static int read_header(const wfs_output *output, wfs_damage *damage, wfs_error *error)
{
    WFS_AUTOPTR(wfs_source) written = wfs_output_source(output, error);
    if (!written)
        return wfs_fail_with(error, error);
    wfs_head head;
    WFS_TRY(wfs_head_read(written, &head, error));
    if (wfs_reader_for(&head) != &wfs_safetensors_reader)
        return 0;
    WFS_AUTO(wfs_builder) builder = {wfs_manifest_new(0), .source = written, .head = &head,
                                     .shard_count = 1};
    if (!builder.manifest)
        return wfs_fail_memory(error);
    int result = wfs_safetensors_reader.read(&builder, error);
    /* The places in a packed file that was only copied are not those of its tensors. */
    if (result == 0 && !(builder.manifest->tensor_count && builder.manifest->tensors->decoder))
        damage->manifest = WFS_STEAL(builder.manifest);
    return result == -ENOMEM ? result : 0;
}

int wfs_recover(const wfs_layout *layout, wfs_source *source, const wfs_extent *content,
                const wfs_output *output, wfs_jobs *jobs, wfs_damage *damage, wfs_error *error)
{
    recovery r = {layout, source, content, output, damage};
    if (!wfs_extent_is_plain(content))
        r.next = wfs_packed_entry(content, wfs_packed_blocks(content->size) + 1);
    if (ftruncate(output->fd, (off_t)content->size) < 0)
        return wfs_fail(error, errno, "%s: %m", output->path);
    WFS_TRY(recover_blocks(&r, jobs, error));
    /* In version 1, the blocks of a file that was resumed onto another would pass. */
    if (damage->cause && !wfs_extent_is_plain(content) && !wfs_packed_is_salted(content))
        damage->is_uncertain = true;
    return damage->lost_count ? read_header(output, damage, error) : 0;
}

static uint64_t lost_in(const wfs_damage *damage, const wfs_manifest_tensor *tensor)
{
    uint64_t start = tensor->source_offset;
    uint64_t end = start + tensor->info.size;
    uint64_t sum = 0;
    size_t first = WFS_BISECT(i, damage->lost_count, damage->lost[i].end > start);
    for (size_t i = first; i < damage->lost_count && damage->lost[i].start < end; i++)
        sum += wfs_min(damage->lost[i].end, end) - wfs_max(damage->lost[i].start, start);
    return sum;
}

static const char *verdict(const wfs_damage *damage)
{
    if (damage->lost_count)
        return "has all the rest, and zeros for what is lost:";
    return damage->is_uncertain ? "has all that is there." : "is whole all the same.";
}

void wfs_damage_text(const wfs_damage *damage, wfs_text *out)
{
    wfs_text_printf(out, "%s\n  ", damage->cause);
    if (!damage->output) {
        wfs_text_puts(out, "Nothing of it is recovered.\n");
        return;
    }
    wfs_text_safe(out, damage->output);
    wfs_text_printf(out, " %s\n", verdict(damage));
    for (size_t i = 0; i < damage->lost_count; i++)
        wfs_text_printf(out, "    bytes %ju to %ju\n", (uintmax_t)damage->lost[i].start,
                        (uintmax_t)damage->lost[i].end - 1);
    for (size_t i = 0; damage->manifest && i < damage->manifest->tensor_count; i++) {
        const wfs_manifest_tensor *tensor = &damage->manifest->tensors[i];
        uint64_t lost = lost_in(damage, tensor);
        if (!lost)
            continue;
        wfs_text_puts(out, "    tensor ");
        wfs_text_printable(out, tensor->info.name, tensor->info.name_length);
        wfs_text_printf(out, ": %ju of its %ju bytes\n", (uintmax_t)lost,
                        (uintmax_t)tensor->info.size);
    }
    if (damage->lost_count && !damage->manifest)
        wfs_text_puts(out, "  No safetensors header is there to say which tensors those are.\n");
    if (damage->is_uncertain)
        wfs_text_puts(out, "  No checksum can show that what it has is this file's own.\n");
}

static void add_lost_tensors(const wfs_damage *damage, wfs_json *json)
{
    const wfs_manifest *manifest = damage->manifest;
    bool lacks_nothing = damage->output && !damage->lost_count;
    if (!manifest && !lacks_nothing) {
        wfs_json_null(json, "tensors");
        return;
    }
    wfs_json_array(json, "tensors");
    for (size_t i = 0; manifest && i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *tensor = &manifest->tensors[i];
        if (lost_in(damage, tensor))
            wfs_json_bytes(json, NULL, tensor->info.name, tensor->info.name_length);
    }
    wfs_json_end(json);
}

void wfs_damage_json(const wfs_damage *damage, wfs_json *json)
{
    wfs_json_object(json, NULL);
    wfs_json_string(json, "error", damage->cause);
    wfs_json_string(json, "output", damage->output);
    wfs_json_bool(json, "uncertain", damage->is_uncertain);
    wfs_json_array(json, "lost");
    for (size_t i = 0; i < damage->lost_count; i++) {
        wfs_json_array(json, NULL);
        wfs_json_number(json, NULL, damage->lost[i].start);
        wfs_json_number(json, NULL, damage->lost[i].end);
        wfs_json_end(json);
    }
    wfs_json_end(json);
    add_lost_tensors(damage, json);
    wfs_json_end(json);
}

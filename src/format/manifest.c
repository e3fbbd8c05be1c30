#include "format/manifest.h"

#include "base/size.h"

const char *wfs_whole_name(wfs_whole whole)
{
    static const char *const names[] = {NULL,     "quantised", "sparse", "nested",
                                        "masked", "subclass",  "sharded"};
    return names[whole];
}

wfs_manifest *wfs_manifest_new(uint64_t version)
{
    wfs_manifest *manifest = malloc(sizeof(*manifest));
    if (manifest)
        *manifest = (wfs_manifest){.refs = 1, .version = version};
    return manifest;
}

wfs_manifest *wfs_manifest_ref(wfs_manifest *manifest)
{
    wfs_refs_take(&manifest->refs);
    return manifest;
}

void wfs_manifest_unref(wfs_manifest *manifest)
{
    if (!manifest || !wfs_refs_drop(&manifest->refs))
        return;
    for (size_t i = 0; i < manifest->source_count; i++)
        wfs_source_unref(manifest->sources[i]);
    wfs_source_unref(manifest->index);
    for (size_t i = 0; i < manifest->input_count; i++)
        wfs_manifest_unref(manifest->inputs[i]);
    free(manifest->inputs);
    free(manifest->origins);
    free(manifest->tensors);
    free(manifest->sources);
    free(manifest->metadata);
    free(manifest->warnings);
    free(manifest->omissions);
    wfs_table_clear(&manifest->by_name);
    wfs_table_clear(&manifest->by_file);
    wfs_pool_clear(&manifest->pool);
    free(manifest);
}

uint32_t wfs_manifest_find_file(const wfs_manifest *manifest, const char *file, size_t length)
{
    uint32_t found = wfs_table_get(&manifest->by_name, file, length);
    if (found != WFS_ABSENT && manifest->tensors[found].file == manifest->tensors[found].info.name)
        return found;
    return wfs_table_get(&manifest->by_file, file, length);
}

int wfs_manifest_check_paths(const wfs_manifest *manifest, wfs_error *error)
{
    for (size_t i = 0; i < manifest->source_count; i++)
        WFS_TRY(wfs_source_check_path(manifest->sources[i], error));
    if (manifest->index)
        return wfs_source_check_path(manifest->index, error);
    return 0;
}

static bool adopt_decoder(const wfs_manifest *manifest, const wfs_data *part, wfs_layout *layout,
                          wfs_decoder *decoder);

static bool adopt_operand(const wfs_manifest *manifest, const wfs_data *part, wfs_layout *layout,
                          size_t number)
{
    wfs_operand operand = {.size = part->size, .at = part->at};
    operand.place = part->place ? *part->place : (wfs_strides){1, {part->size}, {1}};
    uint32_t source;
    if (!wfs_layout_list_source(layout, manifest->sources[part->source], &source) ||
        !adopt_decoder(manifest, part, layout, &operand.decoder))
        return false;
    operand.source = source;
    layout->operands[number] = operand;
    return true;
}

/* Sets DECODER to one that gives PART in LAYOUT, which gains the operands that this takes. */
static bool adopt_decoder(const wfs_manifest *manifest, const wfs_data *part, wfs_layout *layout,
                          wfs_decoder *decoder)
{
    wfs_extent plain = {part->source_offset, part->size};
    *decoder = part->decoder ? *part->decoder : wfs_decoder_new(plain, WFS_DTYPE_UNKNOWN);
    if (!wfs_is_composite(part->decoder))
        return true;
    wfs_computed *operation = &decoder->operation;
    if (layout->last_origin == part->decoder) {
        operation->first_operand = layout->last_first_operand;
        return true;
    }
    /* One decoder's operands are neighbours, so they get their places before any of theirs do. */
    operation->first_operand = layout->operand_count;
    for (size_t i = 0; i < operation->operand_count; i++)
        if (!WFS_APPEND(layout->operands, layout->operand_count, (wfs_operand){0}))
            return false;
    const wfs_composite *composite = (const wfs_composite *)part->decoder;
    for (size_t i = 0; i < operation->operand_count; i++)
        if (!adopt_operand(manifest, &composite->parts[i], layout, operation->first_operand + i))
            return false;
    layout->last_origin = part->decoder;
    layout->last_first_operand = operation->first_operand;
    return true;
}

static int place_part(const wfs_manifest *manifest, const wfs_data *part, uint64_t offset,
                      uint64_t length, wfs_layout *layout, uint64_t at, wfs_error *error);

/* As ranges of their own, so that plain parts take the fast paths. */
static int place_consecutive(const wfs_manifest *manifest, const wfs_composite *composite,
                             uint64_t offset, uint64_t length, wfs_layout *layout, uint64_t at,
                             wfs_error *error)
{
    const wfs_data *parts = composite->parts;
    size_t next = WFS_BISECT(i, composite->decoder.operation.operand_count,
                             parts[i].at + parts[i].size > offset);
    for (uint64_t done = 0, n; done < length; done += n, next++) {
        uint64_t skip = offset + done - parts[next].at;
        n = wfs_min(parts[next].size - skip, length - done);
        WFS_TRY(place_part(manifest, &parts[next], skip, n, layout, at + done, error));
    }
    return 0;
}

static int place_part(const wfs_manifest *manifest, const wfs_data *part, uint64_t offset,
                      uint64_t length, wfs_layout *layout, uint64_t at, wfs_error *error)
{
    wfs_source *source = manifest->sources[part->source];
    const wfs_composite *composite = (const wfs_composite *)part->decoder;
    if (!part->decoder)
        return wfs_layout_add(layout, at, source, NULL, part->source_offset + offset, length,
                              error);
    if (wfs_is_composite(part->decoder) && composite->is_consecutive && length)
        return place_consecutive(manifest, composite, offset, length, layout, at, error);
    wfs_decoder decoder;
    if (!adopt_decoder(manifest, part, layout, &decoder))
        return wfs_fail_memory(error);
    return wfs_layout_add(layout, at, source, &decoder, offset, length, error);
}

int wfs_manifest_place(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                       uint64_t offset, uint64_t length, wfs_layout *layout, uint64_t at,
                       wfs_error *error)
{
    wfs_data whole = wfs_data_of(stored);
    return place_part(manifest, &whole, offset, length, layout, at, error);
}

int wfs_manifest_check_piece(const wfs_manifest *manifest, uint64_t tensor, uint64_t offset,
                             uint64_t length, wfs_error *error)
{
    if (tensor != WFS_LAYOUT && tensor >= manifest->tensor_count)
        return wfs_fail(error, EINVAL, "there is no tensor %ju: the checkpoint has %zu",
                        (uintmax_t)tensor, manifest->tensor_count);
    const wfs_tensor *named = tensor == WFS_LAYOUT ? NULL : &manifest->tensors[tensor].info;
    uint64_t size = named ? named->size : manifest->layout_size;
    if (!wfs_within(offset, length, size))
        return wfs_fail(error, EINVAL, "%ju bytes at %ju pass the end of %s, which has %ju",
                        (uintmax_t)length, (uintmax_t)offset, named ? named->name : "the layout",
                        (uintmax_t)size);
    return 0;
}

static size_t first_ending_after(const wfs_manifest *manifest, uint64_t offset)
{
    const wfs_manifest_tensor *all = manifest->tensors;
    return WFS_BISECT(i, manifest->tensor_count,
                      all[i].info.layout_offset + all[i].info.size > offset);
}

int wfs_manifest_add_piece(const wfs_manifest *manifest, uint64_t tensor, uint64_t offset,
                           uint64_t length, wfs_layout *layout, wfs_error *error)
{
    WFS_TRY(wfs_manifest_check_piece(manifest, tensor, offset, length, error));
    uint64_t base = layout->length;
    if (!wfs_within(base, length, INT64_MAX))
        return wfs_fail(error, EINVAL, "the pieces' total length overflows");
    if (tensor != WFS_LAYOUT)
        return wfs_manifest_place(manifest, &manifest->tensors[tensor], offset, length, layout,
                                  base, error);

    uint64_t end = offset + length;
    for (size_t i = first_ending_after(manifest, offset); i < manifest->tensor_count; i++) {
        const wfs_manifest_tensor *stored = &manifest->tensors[i];
        uint64_t first = stored->info.layout_offset;
        uint64_t start = wfs_max(first, offset);
        if (start >= end)
            break;
        if (stored->info.size)
            WFS_TRY(wfs_manifest_place(manifest, stored, start - first,
                                       wfs_min(first + stored->info.size, end) - start, layout,
                                       base + (start - offset), error));
    }
    layout->length = base + length;
    return 0;
}

int wfs_manifest_whole(const wfs_manifest *manifest, wfs_layout *layout, wfs_error *error)
{
    return wfs_manifest_add_piece(manifest, WFS_LAYOUT, 0, manifest->layout_size, layout, error);
}

int wfs_manifest_send_piece(const wfs_manifest *manifest, const wfs_piece *piece, uint64_t buffer,
                            wfs_transfer *transfer, wfs_error *error)
{
    WFS_TRY(wfs_manifest_add_piece(manifest, piece->tensor, piece->offset, piece->length,
                                   &transfer->layout, error));
    return wfs_transfer_add_target(transfer, buffer, (uintptr_t)piece->to, error);
}

#include "format/safetensors/based.h"

#include "format/derived/edit_state.h"
#include "format/io/head.h"
#include "format/parse.h"
#include "format/reader.h"

#define BLANKS " \t\r\n"

int wfs_base_path_read(wfs_source *source, char **path, wfs_error *error)
{
    char text[PATH_MAX] = {0};
    size_t size = wfs_min(wfs_source_size(source), sizeof(text) - 1);
    WFS_TRY(wfs_source_read(source, 0, text, size, error));
    bool is_text = strlen(text) == wfs_source_size(source);
    const char *start = text + (wfs_slice_starts(wfs_slice_of(text), "\xef\xbb\xbf") ? 3 : 0);
    start += strspn(start, BLANKS);
    size_t length = strlen(start);
    while (length && strchr(BLANKS, start[length - 1]))
        length--;
    if (!is_text || !length || strcspn(start, "\r\n") < length)
        return wfs_fail(error, EIO, "%s: it should hold one line of UTF-8, with the base's path",
                        wfs_source_path(source));
    return (*path = strndup(start, length)) ? 0 : wfs_fail_memory(error);
}

bool wfs_fileset_share_base(wfs_fileset *part, const wfs_fileset *whole)
{
    if (whole->is_derived || !wfs_fileset_has_file(whole, WFS_BASE_FILE))
        return true;
    for (size_t i = whole->shard_count; i < whole->source_count; i++)
        if (!wfs_fileset_add_companion(part, &whole->files[i]))
            return false;
    for (size_t i = 0; i < whole->directory_count; i++) {
        wfs_dirent directory = whole->directories[i];
        if (!(directory.name = wfs_pool_string(&part->pool, directory.name)) ||
            !WFS_APPEND(part->directories, part->directory_count, directory))
            return false;
    }
    wfs_fileset_seal(part);
    if (whole->member_count)
        return WFS_APPEND(part->members, part->member_count, wfs_fileset_ref(whole->members[0]));
    return !whole->problem || wfs_fileset_set_problem(part, whole->problem);
}

wfs_manifest *wfs_base_parse(const wfs_fileset *fileset, const wfs_source *source, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    if (fileset && !fileset->member_count && fileset->problem)
        return wfs_fail_null(error, EIO, "%s", fileset->problem);
    if (!fileset || !fileset->member_count)
        return wfs_fail_null(error, EIO,
                             "%s: it is a difference from another checkpoint; put the path of that "
                             "into a file " WFS_BASE_FILE " beside it",
                             path);
    wfs_manifest *base = wfs_fileset_parse(fileset->members[0], error);
    if (!base && error->code == EIO)
        wfs_error_set(error, EIO, "%s: its base cannot be read: %s", path, error->message);
    return base;
}

const wfs_manifest_tensor *wfs_base_find(const wfs_manifest *base,
                                         const wfs_manifest_tensor *stored)
{
    uint32_t number = wfs_table_get(&base->by_name, stored->info.name, stored->info.name_length);
    const wfs_manifest_tensor *found = number == WFS_ABSENT ? NULL : &base->tensors[number];
    if (found && found->info.size == stored->info.size && found->dtype == stored->dtype)
        return found;
    return NULL;
}

static int take_base(wfs_manifest *manifest, const wfs_manifest *base, wfs_error *error)
{
    uint32_t first;
    return wfs_edit_take_sources(&(wfs_edit_state){manifest}, base, &first, error);
}

/* Sets DATA to the bytes of SEGMENT, which are those of the tensor STORED unless that is NULL. */
static int describe_segment(wfs_builder *builder, const wfs_difference *difference,
                            const wfs_segment *segment, const wfs_manifest_tensor *stored,
                            wfs_data *data, wfs_error *error)
{
    wfs_manifest *manifest = builder->manifest;
    const wfs_manifest *base = manifest->inputs[0];
    wfs_data operands[WFS_DIFFERENCE_OPERANDS] = {
        {.source = (uint32_t)builder->shard, .size = wfs_source_size(builder->source)}};
    bool uses_base = segment->uses_base && stored;
    if (uses_base) {
        const wfs_manifest_tensor *found = wfs_base_find(base, stored);
        if (!found)
            return wfs_builder_fail(builder, error,
                                    "its base %s has no tensor %s of its type and size, so it is "
                                    "not the one that it was packed against",
                                    wfs_source_path(base->index ? base->index : base->sources[0]),
                                    stored->info.name);
        operands[WFS_DIFFERENCE_BASE] = wfs_data_of(found);
        if (!wfs_data_move_sources(&manifest->pool, &operands[WFS_DIFFERENCE_BASE],
                                   (uint32_t)(manifest->source_count - base->source_count)))
            return wfs_fail_memory(error);
    }
    wfs_extent extent = wfs_segment_extent(difference, segment);
    wfs_decoder decoder =
        wfs_decoder_of_operation(WFS_OP_DIFFERENCE, WFS_DTYPE_UNKNOWN, segment->size);
    decoder.operation.difference =
        (wfs_segment_blocks){wfs_packed_entry(&extent, 0), extent.crc, segment->first_block};
    wfs_manifest_tensor made = {0};
    if (wfs_edit_operate(&(wfs_edit_state){manifest}, &made, &decoder, operands, 1U + uses_base,
                         error) < 0)
        return wfs_fail(error, error->code, "%s: %s", wfs_source_path(builder->source),
                        error->message);
    *data = wfs_data_of(&made);
    data->at = segment->start;
    return 0;
}

/* The segments follow one another in it. */
static wfs_composite *new_original(wfs_manifest *manifest, const wfs_difference *difference)
{
    wfs_composite *all =
        wfs_pool_new(&manifest->pool, sizeof(*all) + difference->count * sizeof(wfs_data));
    if (!all)
        return NULL;
    all->decoder = wfs_decoder_of_operation(WFS_OP_ASSEMBLE, WFS_DTYPE_UNKNOWN, difference->size);
    all->decoder.operation.operand_count = difference->count;
    all->is_consecutive = true;
    manifest->original =
        (wfs_manifest_tensor){.info.size = difference->size, .decoder = &all->decoder};
    return all;
}

/* An empty tensor has no segment, and is never read. */
static size_t skip_empty(const wfs_manifest *manifest, size_t number)
{
    while (number < manifest->tensor_count && !manifest->tensors[number].info.size)
        number++;
    return number;
}

int wfs_difference_describe(wfs_builder *builder, const wfs_difference *difference, size_t first,
                            wfs_error *error)
{
    wfs_manifest *manifest = builder->manifest;
    if (builder->fileset)
        WFS_TRY(wfs_difference_check_length(builder->source, difference, error));
    if (!manifest->input_count) {
        WFS_AUTOPTR(wfs_manifest) base = wfs_base_parse(builder->fileset, builder->source, error);
        WFS_TRY(base ? take_base(manifest, base, error) : wfs_fail_with(error, error));
    }
    wfs_composite *all = new_original(manifest, difference);
    if (!all)
        return wfs_fail_memory(error);
    first = skip_empty(manifest, first);
    for (size_t i = 0; i < difference->count; i++) {
        const wfs_segment *segment = &difference->segments[i];
        wfs_manifest_tensor *tensors = manifest->tensors;
        bool is_tensor = first < manifest->tensor_count &&
                         tensors[first].source_offset == segment->start &&
                         tensors[first].info.size == segment->size;
        WFS_TRY(describe_segment(builder, difference, segment, is_tensor ? &tensors[first] : NULL,
                                 &all->parts[i], error));
        if (!is_tensor)
            continue;
        tensors[first].decoder = all->parts[i].decoder;
        first = skip_empty(manifest, first + 1);
    }
    if (first < manifest->tensor_count)
        return wfs_builder_fail(builder, error, "tensor %s is none of its segments",
                                manifest->tensors[first].info.name);
    return 0;
}

wfs_manifest *wfs_difference_parse(wfs_source *source, const wfs_manifest *base, wfs_error *error)
{
    wfs_head head;
    if (wfs_head_read(source, &head, error) < 0)
        return NULL;
    WFS_AUTO(wfs_builder) builder = {wfs_manifest_new(0), .source = source, .head = &head,
                                     .shard_count = 1};
    wfs_manifest *manifest = builder.manifest;
    if (!manifest || !WFS_APPEND(manifest->sources, manifest->source_count, wfs_source_ref(source)))
        return wfs_fail_memory_null(error);
    if (take_base(manifest, base, error) < 0 || wfs_safetensors_reader.read(&builder, error) < 0)
        return NULL;
    return WFS_STEAL(builder.manifest);
}

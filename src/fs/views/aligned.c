/* aligned/: SOURCE again, with safetensors realigned where they need it, converted pickles, and the
 * files that derivations describe. */
#include "decode/packed/packed.h"
#include "format/files/file_name.h"
#include "format/safetensors/based.h"
#include "format/safetensors/rewrite.h"
#include "format/unfinished.h"
#include "format/writer.h"
#include "fs/views/converted.h"

static uint64_t size_unchanged(const wfs_content *content, const wfs_manifest_tensor *stored)
{
    return content->parsed->fileset->files[0].stamp.size;
}

static bool may_hold_weights(const char *name)
{
    return wfs_is_candidate(name) || wfs_has_suffix(name, WFS_DISTRIBUTED_SUFFIX) ||
           strcasestr(name, ".onnx");
}

/* No loader could tell an unfinished download's zeros from weights. */
static int check_finished(const wfs_fileset *alone, wfs_error *error)
{
    if (!may_hold_weights(alone->name))
        return 0;
    WFS_AUTOPTR(wfs_source) source = wfs_dirent_source(alone->directory, alone->files, error);
    return source ? wfs_source_check_finished(source, error) : -EIO;
}

static int lay_out_unchanged(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    const wfs_fileset *fileset = content->parsed->fileset;
    WFS_AUTOPTR(wfs_source) source = wfs_dirent_source(fileset->directory, fileset->files, error);
    if (!source)
        return -EIO;
    if (!fileset->files->is_packed)
        return wfs_layout_add(layout, 0, source, NULL, 0, wfs_source_size(source), error);
    WFS_AUTO(wfs_difference) difference = {0};
    WFS_TRY(wfs_difference_open(source, &difference, error));
    if (difference.count) {
        WFS_AUTOPTR(wfs_manifest) manifest = NULL;
        WFS_TRY(wfs_parsed_manifest(content->parsed, &manifest, error));
        return wfs_manifest_place(manifest, &manifest->original, 0, difference.size, layout, 0,
                                  error);
    }
    wfs_extent original;
    WFS_TRY(wfs_packed_open(source, &original, error));
    wfs_decoder decoder = wfs_decoder_new(original, WFS_DTYPE_UNKNOWN);
    return wfs_layout_add(layout, 0, source, &decoder, 0, original.size, error);
}

static int build_unchanged(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_TRY(check_finished(content->parsed->fileset, error));
    return lay_out_unchanged(content, layout, error);
}

static const wfs_file_ops unchanged = {build_unchanged, size_unchanged};

/* A file that cannot be parsed stays as it is, so that its loader can say what it makes of it. */
static int build_realigned(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_TRY(check_finished(content->parsed->fileset, error));
    /* The usual names are taken at their word, so that a damaged file is logged. */
    if (!wfs_is_named_safetensors(content->parsed->fileset->name) &&
        wfs_parsed_sniff(content->parsed) != &wfs_safetensors_reader)
        return lay_out_unchanged(content, layout, error);
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    int result = wfs_parsed_manifest(content->parsed, &manifest, error);
    if (result < 0 && !content->parsed->failure)
        return result;
    if (result == 0 && wfs_rewrite_is_needed(manifest))
        return wfs_rewrite_layout(manifest, 0, layout, error);
    return lay_out_unchanged(content, layout, error);
}

static const wfs_file_ops realigned = {build_realigned};

static int build_derived(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    WFS_TRY(wfs_parsed_manifest(content->parsed, &manifest, error));
    const wfs_writer *writer = wfs_writer_for_derivation(content->parsed->fileset->files->name);
    return writer->layout(manifest, (wfs_span){.count = manifest->tensor_count, .total = 1}, layout,
                          error);
}

static const wfs_file_ops derived = {build_derived};

/* One that has a mistake is listed too, or a loader would quietly take other weights. */
static int list_derived(const wfs_dir_scan *scan, wfs_entries *entries, wfs_error *error)
{
    for (size_t i = 0; i < scan->catalog->count; i++) {
        const wfs_fileset *fileset = scan->catalog->filesets[i];
        const wfs_writer *writer =
            fileset->is_derived ? wfs_writer_for_derivation(fileset->files->name) : NULL;
        if (writer)
            WFS_TRY(wfs_entries_add(entries, fileset->name, "",
                                    (wfs_content){&derived, scan->parsed[i]}, error));
    }
    return 0;
}

static bool is_shown(const wfs_dir_scan *scan, const wfs_entries *entries, const wfs_dirent *file)
{
    const wfs_catalog *catalog = scan->catalog;
    bool may_be_file =
        file->error == WFS_PENDING &&
        wfs_table_get(&entries->by_name, file->name, strlen(file->name)) == WFS_ABSENT;
    /* A copy of the directory would otherwise hold the same checkpoint twice. */
    if (wfs_writer_for_derivation(file->name))
        return false;
    /* No file here needs a base. */
    if (strcmp(file->name, WFS_BASE_FILE) == 0)
        return false;
    return (S_ISREG(file->mode) || may_be_file) &&
           (!scan->mount->file[0] ||
            (catalog->count && wfs_fileset_has_file(catalog->filesets[0], file->name)));
}

static int list_file(const wfs_dir_scan *scan, const wfs_dirent *file, wfs_entries *entries,
                     wfs_error *error)
{
    if (!is_shown(scan, entries, file))
        return 0;
    WFS_AUTOPTR(wfs_fileset) alone = wfs_fileset_single(scan->catalog->listing.directory, file);
    ptrdiff_t owner = file->is_packed ? wfs_catalog_owner(scan->catalog, file->name, NULL) : -1;
    if (alone && owner >= 0 && !wfs_fileset_share_base(alone, scan->catalog->filesets[owner]))
        return wfs_fail_memory(error);
    WFS_AUTOPTR(wfs_parsed) parsed = alone ? wfs_parsed_get(scan->mount, alone) : NULL;
    if (!parsed)
        return wfs_fail_memory(error);
    bool may_be_safetensors = wfs_checkpoint_extension(file->name) || scan->mount->file[0];
    const wfs_file_ops *ops = may_be_safetensors ? &realigned : &unchanged;
    return wfs_entries_add(entries, file->name, "", (wfs_content){ops, parsed}, error);
}

static int list(const wfs_dir_scan *scan, wfs_entries *entries, wfs_error *error)
{
    const wfs_catalog *catalog = scan->catalog;
    for (size_t i = 0; i < catalog->listing.count; i++)
        WFS_TRY(list_file(scan, &catalog->listing.entries[i], entries, error));
    /* Where a directory cannot be listed, only the index tells of its shards. */
    bool is_one = scan->mount->file[0] && catalog->count;
    for (size_t i = 0; is_one && i < catalog->filesets[0]->shard_count; i++) {
        const wfs_dirent *shard = &catalog->filesets[0]->files[i];
        if (!strchr(shard->name, '/') && !wfs_listing_find(&catalog->listing, shard->name))
            WFS_TRY(list_file(scan, shard, entries, error));
    }
    WFS_TRY(list_derived(scan, entries, error));
    return wfs_list_converted(scan, entries, error);
}

const wfs_view wfs_aligned_view = {.name = "aligned", .list = list, .mirrors = true};

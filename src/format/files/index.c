#include "format/files/index.h"

#include <limits.h>
#include <string.h>

#include "base/path.h"
#include "base/size.h"
#include "format/builder.h"
#include "format/io/head.h"
#include "format/io/json_scan.h"

/* About 130 bytes for each of WFS_MAX_TENSORS. */
#define MAX_INDEX (256 * WFS_MIB)

void wfs_index_clear(wfs_index *index)
{
    free(index->shards);
    for (size_t i = 0; i < index->member_count; i++)
        wfs_fileset_unref(index->members[i]);
    free(index->members);
    free(index->directories);
    wfs_table_clear(&index->by_shard);
    wfs_pool_clear(&index->pool);
    *index = (wfs_index){0};
}

static bool stays_inside(wfs_slice path)
{
    if (path.length == 0 || path.length >= PATH_MAX || path.bytes[0] == '/' ||
        memchr(path.bytes, '\0', path.length))
        return false;
    for (size_t start = 0, at = 0; at <= path.length; at++) {
        if (at < path.length && path.bytes[at] != '/' && path.bytes[at] != '\\')
            continue;
        if (wfs_slice_is((wfs_slice){path.bytes + start, at - start}, ".."))
            return false;
        start = at + 1;
    }
    return true;
}

int wfs_index_add(wfs_index *index, wfs_slice name, const char *path, wfs_error *error)
{
    name = wfs_path_undotted(name);
    if (stays_inside(name))
        return wfs_index_add_own(index, name, path, error);
    return wfs_fail(error, EIO,
                    "%s: the shard \"%.*s\" is refused: a checkpoint may only name files in or "
                    "below its own directory",
                    path, WFS_SLICE_ARGS(name));
}

int wfs_index_add_own(wfs_index *index, wfs_slice name, const char *path, wfs_error *error)
{
    if (wfs_table_key(&index->by_shard, name.bytes, name.length))
        return 0;
    if (index->shard_count == WFS_MAX_SHARDS)
        return wfs_fail(error, EIO, "%s: more shards than the limit of %d", path, WFS_MAX_SHARDS);
    char *copy = wfs_pool_copy(&index->pool, name.bytes, name.length);
    if (!copy ||
        !wfs_table_set(&index->by_shard, copy, name.length, (uint32_t)index->shard_count) ||
        !WFS_APPEND(index->shards, index->shard_count, copy))
        return wfs_fail_memory(error);
    return 0;
}

static int read_weight_map(wfs_index *index, wfs_scanner *scanner, const char *path,
                           wfs_index_visitor visit, void *context, wfs_error *error)
{
    WFS_AUTO(wfs_text) key = {0};
    WFS_AUTO(wfs_text) value = {0};
    wfs_slice tensor;
    wfs_slice file;
    wfs_slice last = {0}; /* most tensors lie in the shard of the one before */
    wfs_scan_open(scanner, '{');
    for (size_t count = 0;
         wfs_scan_member(scanner, &tensor, &key) && wfs_scan_string(scanner, &file, &value);
         count++) {
        if (count == WFS_MAX_TENSORS)
            return wfs_fail(error, EIO, "%s: more tensors than the limit of %d", path,
                            WFS_MAX_TENSORS);
        if (!count || file.length != last.length ||
            memcmp(file.bytes, last.bytes, file.length) != 0) {
            WFS_TRY(wfs_index_add(index, file, path, error));
            last = wfs_path_undotted(file);
            last.bytes = wfs_table_key(&index->by_shard, last.bytes, last.length);
        }
        if (visit)
            WFS_TRY(visit(context, tensor, last.bytes, error));
    }
    return 0;
}

static int parse(wfs_index *index, wfs_scanner *scanner, const char *path, wfs_index_visitor visit,
                 void *context, wfs_error *error)
{
    WFS_AUTO(wfs_text) scratch = {0};
    wfs_slice key;
    bool found = false;
    wfs_scan_open(scanner, '{');
    while (wfs_scan_member(scanner, &key, &scratch)) {
        if (!wfs_slice_is(key, "weight_map")) {
            wfs_scan_skip(scanner, NULL);
            continue;
        }
        if (found)
            return wfs_fail(error, EIO, "%s: it has two weight_maps", path);
        found = true;
        WFS_TRY(read_weight_map(index, scanner, path, visit, context, error));
    }
    if (wfs_scan_peek(scanner))
        scanner->problem = "there is more text after the end";
    if (scanner->lacks_memory)
        return wfs_fail_memory(error);
    if (scanner->problem)
        return wfs_fail(error, EIO, "%s: the index is %s: %s at byte %td", path,
                        scanner->at == scanner->end ? "truncated" : "not valid", scanner->problem,
                        scanner->at - scanner->start);
    if (!index->shard_count)
        return wfs_fail(error, EIO, "%s: the index has no weight_map that names a shard", path);
    return 0;
}

int wfs_json_file_read(wfs_source *source, const char *what, uint64_t limit, char **text,
                       wfs_slice *content, wfs_error *error)
{
    const char *path = wfs_source_path(source);
    uint64_t size = wfs_source_size(source);
    wfs_head head;
    WFS_TRY(wfs_head_read(source, &head, error));
    if (wfs_head_diagnose(&head))
        return wfs_fail(error, EIO, "%s: %s", path, wfs_head_diagnose(&head));
    if (memchr(head.bytes, '\0', wfs_min(head.length, 4)))
        return wfs_fail(error, EIO, "%s: %s that looks like UTF-16; save it as UTF-8", path, what);
    if (size > limit)
        return wfs_fail(error, EIO, "%s: %s of %s is over the limit of %s", path, what,
                        WFS_SIZE(size), WFS_SIZE(limit));
    if (!(*text = malloc(size)))
        return wfs_fail_memory(error);
    size_t mark = wfs_head_starts(&head, "\xef\xbb\xbf", 3) ? 3 : 0;
    *content = (wfs_slice){*text + mark, size - mark};
    return wfs_source_read(source, 0, *text, size, error);
}

int wfs_json_file_load(wfs_source *source, const char *what, uint64_t limit, size_t flags,
                       json_t **root, wfs_error *error)
{
    WFS_AUTOFREE char *text = NULL;
    wfs_slice content;
    json_error_t problem;
    WFS_TRY(wfs_json_file_read(source, what, limit, &text, &content, error));
    WFS_TRY(wfs_json_load(content, flags, root, &problem, error));
    if (*root)
        return 0;
    return wfs_fail(error, EIO, "%s: it is not valid JSON in UTF-8: line %d, column %d: %s",
                    wfs_source_path(source), problem.line, problem.column, problem.text);
}

int wfs_index_read(wfs_index *index, wfs_source *source, wfs_index_visitor visit, void *context,
                   wfs_error *error)
{
    WFS_AUTOFREE char *text = NULL;
    wfs_slice content;
    WFS_TRY(wfs_json_file_read(source, "an index", MAX_INDEX, &text, &content, error));
    wfs_scanner scanner = wfs_scan(text, wfs_source_size(source));
    scanner.at = content.bytes;
    return parse(index, &scanner, wfs_source_path(source), visit, context, error);
}

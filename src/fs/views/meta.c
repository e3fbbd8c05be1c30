/* meta/: what each checkpoint holds, or why it cannot be read. */
#include "format/describe.h"
#include "fs/views/view.h"

void wfs_parsed_describe(wfs_parsed *parsed, wfs_text *out)
{
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    wfs_error problem;
    bool readable = wfs_parsed_manifest(parsed, &manifest, &problem) == 0;
    out->failed |= !readable && !parsed->failure;
    wfs_describe_json(out, parsed->fileset, manifest, readable ? NULL : problem.message);
}

static int build(const wfs_content *content, wfs_layout *layout, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    wfs_parsed_describe(content->parsed, &json);
    if (json.failed)
        return wfs_fail_memory(error);
    wfs_layout_set_header(layout, WFS_STEAL(json.data), json.length);
    return 0;
}

static const wfs_file_ops document = {build};

static int list(const wfs_dir_scan *scan, wfs_entries *entries, wfs_error *error)
{
    for (size_t i = 0; i < scan->catalog->count; i++)
        WFS_TRY(wfs_entries_add(entries, scan->catalog->filesets[i]->name, ".json",
                                (wfs_content){&document, scan->parsed[i]}, error));
    return 0;
}

const wfs_view wfs_meta_view = {.name = "meta", .list = list};

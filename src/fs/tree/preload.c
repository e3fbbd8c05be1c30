#include "fs/tree/preload.h"

static int is_interrupted(void *request, uint64_t done, uint64_t total)
{
    return wfs_request_is_interrupted(request);
}

int wfs_preload(wfs_request *request, wfs_lease_record **lease)
{
    const wfs_node *node = request->node;
    wfs_residents *table = &request->mount->service.table;
    const wfs_fileset *fileset = node->content.parsed->fileset;
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    WFS_TRY(wfs_parsed_manifest(node->content.parsed, &manifest, NULL));
    WFS_AUTOFREE char *name =
        wfs_format("%s/%s%s/%s%s", node->view->name, node->folder->path, fileset->name,
                   manifest->tensors[node->content.number].file, node->view->suffix);
    if (!name)
        return -ENOMEM;
    wfs_error error;
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(node->content.ops->build(&node->content, &layout, &error));
    wfs_attachment attachment = {.layout = &layout,
                                 .name = name,
                                 .version = fileset->version,
                                 .device = {WFS_DEVICE_CPU},
                                 .uid = request->uid,
                                 .asker = "a reader of the mount",
                                 .as_file = true};
    WFS_TRY(wfs_residents_attach(table, &attachment, &(wfs_progress_hook){is_interrupted, request},
                                 &error));
    *lease = attachment.lease;
    return wfs_lease_activate(table, *lease, request->pid);
}

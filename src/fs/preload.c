#include "fs/preload.h"

#include <string.h>
#include <sys/resource.h>

#include "core/size.h"

/* Each copy keeps a descriptor, and the table is searched from end to end. This is several times
 * the tensors of any dense model. */
#define MOST_COPIES 4096
/* The rest of the descriptors are left for sources. */
#define DESCRIPTOR_SHARE 4

/* Keeps the count of copies within bounds, by dropping the one that has been idle for longest. */
static bool make_way(wfs_residents *table, const char *name)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    WFS_LOCK(&table->lock);
    wfs_copy *oldest = NULL;
    size_t count = 0;
    for (wfs_copy *copy = table->copies; copy; copy = copy->next) {
        if (!copy->as_file)
            continue;
        if (strcmp(copy->name, name) == 0)
            return true;
        count++;
        if (wfs_copy_is_idle(copy) && (!oldest || copy->idle_since < oldest->idle_since))
            oldest = copy;
    }
    if (count < wfs_min(MOST_COPIES, files.rlim_cur / DESCRIPTOR_SHARE))
        return true;
    if (oldest)
        wfs_copy_drop(oldest);
    return oldest != NULL;
}

static int build(const void *context, wfs_layout *layout, wfs_error *error)
{
    const wfs_content *content = context;
    return content->maker->build(content, layout, error);
}

static int is_interrupted(void *request, uint64_t done, uint64_t total)
{
    return wfs_request_is_interrupted(request);
}

int wfs_preload(wfs_request *request, wfs_hold **hold)
{
    const wfs_node *node = request->node;
    wfs_residents *table = &request->mount->residents;
    const wfs_candidate *candidate = node->content.slot->candidate;
    WFS_AUTOPTR(wfs_model) model = NULL;
    WFS_TRY(wfs_slot_model(node->content.slot, &model, NULL));
    WFS_AUTOFREE char *name =
        wfs_format("%s/%s%s/%s%s", node->view->name, node->folder->path, candidate->name,
                   model->items[node->content.item].file, node->view->suffix);
    if (!name || !make_way(table, name))
        return -ENOMEM;
    wfs_attachment attachment = {.name = name,
                                 .version = candidate->version,
                                 .device = {WFS_DEVICE_CPU},
                                 .uid = request->uid,
                                 .build = build,
                                 .context = &node->content,
                                 .as_file = true};
    wfs_error error;
    WFS_TRY(
        wfs_residents_attach(table, &attachment, &(wfs_watch){is_interrupted, request}, &error));
    *hold = attachment.hold;
    return wfs_hold_confirm(table, *hold, request->pid);
}

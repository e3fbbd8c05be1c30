#include "fs/tree/backing.h"

#include "base/size.h"
#include "fs/tree/preload.h"

static bool is_unchanged(const wfs_node *node, const wfs_layout *layout)
{
    return node->view->mirrors && !layout->header && layout->source_count == 1 &&
           wfs_source_is_local(layout->sources[0]) && !layout->decoder_count &&
           layout->length == wfs_source_size(layout->sources[0]);
}

static bool is_preloaded(const wfs_node *node, const wfs_layout *layout)
{
    return node->folder->mount->options->preload && node->kind == WFS_NODE_TENSOR && layout->length;
}

static wfs_backing *join(wfs_node *node)
{
    WFS_LOCK(&node->folder->mount->backing_lock);
    if (!node->backing) {
        node->backing = malloc(sizeof(wfs_backing));
        if (!node->backing)
            return NULL;
        *node->backing = (wfs_backing){.node = node, .lock = PTHREAD_MUTEX_INITIALIZER};
    }
    node->backing->opens++;
    return node->backing;
}

/* Whatever goes wrong here, the daemon serves the file, and a read meets any real fault again. */
static void choose(wfs_backing *backing, wfs_request *request)
{
    wfs_passthrough *passthrough = &request->mount->passthrough;
    const wfs_layout *layout = &backing->layout;
    if (is_unchanged(backing->node, layout)) {
        backing->source_fd = wfs_source_descriptor(layout->sources[0]);
        backing->source = layout->sources[0];
    }
    if ((!backing->source && !is_preloaded(backing->node, layout)) ||
        wfs_passthrough_obstacle(passthrough))
        return;
    int fd = backing->source ? backing->source_fd : wfs_preload(request, &backing->lease);
    if (fd >= 0)
        backing->id = wfs_passthrough_register(passthrough, fd);
}

static int build(wfs_backing *backing, wfs_request *request, wfs_error *error)
{
    const wfs_content *content = &backing->node->content;
    WFS_LOCK(&backing->lock);
    if (backing->is_built)
        return 0;
    wfs_layout_clear(&backing->layout);
    WFS_TRY(content->ops->build(content, &backing->layout, error));
    WFS_TRY(wfs_layout_hold(&backing->layout, error));
    choose(backing, request);
    backing->is_built = true;
    return 0;
}

int wfs_backing_open(wfs_request *request, wfs_backing **backing, wfs_error *error)
{
    if (!(*backing = join(request->node)))
        return wfs_fail_memory(error);
    WFS_TRY(build(*backing, request, error));
    /* Another open may be holding a version that has been replaced, which this one must not get.
     * Asking a store would take a round trip, so a remote file is trusted until the next scan. */
    const wfs_layout *layout = &(*backing)->layout;
    for (size_t i = 0; i < layout->source_count; i++)
        if (wfs_source_is_local(layout->sources[i]))
            WFS_TRY(wfs_source_check_path(layout->sources[i], error));
    return 0;
}

static bool leave(wfs_backing *backing)
{
    WFS_LOCK(&backing->node->folder->mount->backing_lock);
    if (--backing->opens)
        return false;
    backing->node->backing = NULL;
    return true;
}

void wfs_backing_close(wfs_backing *backing)
{
    if (!backing || !leave(backing))
        return;
    wfs_mount *mount = backing->node->folder->mount;
    if (backing->id)
        wfs_passthrough_unregister(&mount->passthrough, backing->id);
    if (backing->lease)
        wfs_lease_end(&mount->service.table, backing->lease);
    wfs_layout_clear(&backing->layout);
    free(backing);
}
WFS_DEFINE_AUTOPTR(wfs_backing, wfs_backing_close)

static wfs_backing *join_if_open(const wfs_node *node)
{
    WFS_LOCK(&node->folder->mount->backing_lock);
    if (node->backing)
        node->backing->opens++;
    return node->backing;
}

void wfs_backing_follow(const wfs_node *node, struct stat *status)
{
    if (node->kind != WFS_NODE_FILE)
        return;
    WFS_AUTOPTR(wfs_backing) backing = join_if_open(node);
    struct stat now;
    if (!backing || !backing->source || fstat(backing->source_fd, &now) < 0)
        return;
    status->st_size = now.st_size;
    status->st_blocks = (blkcnt_t)wfs_divide_up((uint64_t)now.st_size, 512);
    status->st_atim = status->st_mtim = now.st_mtim;
}

#include "fs/backing.h"

#include "core/size.h"
#include "fs/preload.h"

static bool is_unchanged(const wfs_node *node, const wfs_layout *layout)
{
    return node->view->mirrors && !layout->header && layout->source_count == 1 &&
           !layout->decoder_count && layout->length == wfs_source_size(layout->sources[0]);
}

static bool is_preloaded(const wfs_node *node, const wfs_layout *layout)
{
    return node->folder->mount->options->preload && node->kind == WFS_NODE_TENSOR && layout->length;
}

static wfs_backing *join(wfs_node *node, wfs_source *source)
{
    WFS_LOCK(&node->folder->mount->backing_lock);
    if (!node->backing) {
        node->backing = malloc(sizeof(wfs_backing));
        if (!node->backing)
            return NULL;
        /* The layout holds the source already, so this opens nothing and cannot fail. */
        *node->backing = (wfs_backing){.node = node,
                                       .source = source ? wfs_source_ref(source) : NULL,
                                       .source_fd = source ? wfs_source_hold(source, NULL) : -1,
                                       .lock = PTHREAD_MUTEX_INITIALIZER};
    }
    node->backing->opens++;
    return node->backing;
}

/* Whatever goes wrong here, the daemon serves the file, and a read meets any real fault again. */
static void choose(wfs_backing *backing, fuse_req_t request)
{
    wfs_mount *mount = backing->node->folder->mount;
    WFS_LOCK(&backing->lock);
    if (backing->is_chosen)
        return;
    backing->is_chosen = true;
    if (wfs_passthrough_obstacle(&mount->passthrough))
        return;
    int fd =
        backing->source ? backing->source_fd : wfs_preload(backing->node, request, &backing->hold);
    if (fd >= 0)
        backing->id = wfs_passthrough_register(&mount->passthrough, fd);
}

int wfs_backing_open(wfs_node *node, const wfs_layout *layout, fuse_req_t request,
                     wfs_backing **backing, wfs_error *error)
{
    bool unchanged = is_unchanged(node, layout);
    if (!unchanged && !is_preloaded(node, layout))
        return 0;
    *backing = join(node, unchanged ? layout->sources[0] : NULL);
    if (!*backing)
        return wfs_fail_memory(error);
    choose(*backing, request);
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
    if (backing->hold)
        wfs_hold_release(&mount->residents, backing->hold);
    if (backing->source)
        wfs_source_release(backing->source);
    wfs_source_unref(backing->source);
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
    if (!backing || fstat(backing->source_fd, &now) < 0)
        return;
    status->st_size = now.st_size;
    status->st_blocks = (blkcnt_t)wfs_divide_up((uint64_t)now.st_size, 512);
    status->st_atim = status->st_mtim = status->st_ctim = now.st_mtim;
}

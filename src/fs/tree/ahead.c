#include "fs/tree/ahead.h"

#include <string.h>

#include "base/size.h"
#include "os/threads.h"

/* How far the fetching keeps ahead; the distance between the pages left out, each of which stops
 * the reader for a round trip; and one fetcher's share at a time. */
#define LEAD (16 * WFS_MIB)
#define STRIDE (8 * WFS_MIB)
#define SHARE (2 * WFS_MIB)
/* The kernel's own read-ahead reaches so far, and its requests overtake one another within that. */
#define NEAR (2 * WFS_MIB)
/* More than the kernel reads for a look at a header. */
#define MIN_RUN (4 * WFS_MIB)
/* Smaller tensors are no part of a walk: they take a request or two. */
#define MIN_WALKED WFS_MIB
/* Finding a tensor's successor looks at all. Each look must be paid for by so many of its bytes. */
#define BYTES_A_LOOK (8 * WFS_KIB)

/* As a listing has them; by name, as shells and diff sort them; by inode, as cp and tar do. */
enum {
    BY_POSITION = 1,
    BY_NAME,
    BY_INODE,
};

static wfs_mount *mount_of(const wfs_handle *handle)
{
    return handle->node->folder->mount;
}

/* A tensor of a handle's checkpoint, as a file in the same view. */
typedef struct sibling {
    uint32_t number;
    uint64_t size; /* 0 if the view does not show it */
    uint64_t inode;
    char name[NAME_MAX + 1];
} sibling;

static void look_at(const wfs_handle *handle, uint32_t number, sibling *file)
{
    const wfs_node *node = handle->node;
    const wfs_manifest_tensor *stored = &handle->manifest->tensors[number];
    bool is_shown = !node->view->shows || node->view->shows(stored);
    file->number = number;
    file->size = is_shown ? node->content.ops->size(&node->content, stored) : 0;
    strcpy(stpcpy(file->name, stored->file), node->view->suffix); // NOLINT: names are made to fit
    file->inode = wfs_node_inode(&(wfs_node){{.hash = node->parent_inode}}, file->name);
}

static bool precedes(const sibling *a, const sibling *b, int order)
{
    if (order == BY_POSITION)
        return a->number < b->number;
    return order == BY_NAME ? strcmp(a->name, b->name) < 0 : a->inode < b->inode;
}

/* The first large tensor after number AFTER. */
static bool find_successor(const wfs_handle *handle, uint32_t after, int order, sibling *next)
{
    const wfs_manifest *manifest = handle->manifest;
    if (manifest->tensor_count > handle->backing->layout.length / BYTES_A_LOOK)
        return false;
    sibling from;
    sibling other;
    bool is_found = false;
    look_at(handle, after, &from);
    for (uint32_t i = 0; i < manifest->tensor_count; i++) {
        look_at(handle, i, &other);
        if (other.size >= MIN_WALKED && precedes(&from, &other, order) &&
            (!is_found || precedes(&other, next, order))) {
            *next = other;
            is_found = true;
        }
    }
    return is_found;
}

/* Under the lock. */
static struct wfs_walk *walk_of(const wfs_handle *handle)
{
    wfs_walks *walks = &mount_of(handle)->walks;
    uint64_t key = wfs_hash_number(handle->node->parent_inode, handle->manifest->version);
    for (size_t i = 0; i < WFS_COUNT(walks->each); i++)
        if (walks->each[i].key == key)
            return &walks->each[i];
    struct wfs_walk *fresh = &walks->each[walks->count++ % WFS_COUNT(walks->each)];
    *fresh = (struct wfs_walk){key};
    return fresh;
}

/* Of the file called NAME in the directory of the handle's file. */
static char *path_of(const wfs_handle *handle, const char *name)
{
    const wfs_node *node = handle->node;
    const char *checkpoint = handle->manifest ? node->content.parsed->fileset->name : ".";
    return wfs_format("%s/%s/%s%s/%s", mount_of(handle)->mountpoint, node->view->name,
                      node->folder->path, checkpoint, name);
}

/* Bytes FROM to TO of a file of SIZE, without the pages that are left out. */
static void fetch(wfs_mount *mount, wfs_fetch whole, uint64_t size)
{
    uint64_t page = (uint64_t)getpagesize();
    uint64_t end = wfs_min(whole.end, (size - 1) / page * page);
    for (uint64_t at = whole.start; whole.path && at < end; at += SHARE)
        wfs_fetchers_add(&mount->fetchers,
                         (wfs_fetch){whole.path, whole.inode, at + (at && at % STRIDE == 0) * page,
                                     wfs_min(at + SHARE, end)});
}

static void fetch_successor(const wfs_handle *handle)
{
    sibling next;
    if (!find_successor(handle, handle->node->content.number, handle->pass.order, &next))
        return;
    WFS_AUTOFREE char *path = path_of(handle, next.name);
    fetch(mount_of(handle), (wfs_fetch){path, next.inode, 0, LEAD}, next.size);
    WFS_LOCK(&mount_of(handle)->walks.lock);
    walk_of(handle)->prepared = next.number + 1;
}

/* From FROM, which is a whole number of shares, to well past the reader. */
static void top_up(wfs_handle *handle, uint64_t from)
{
    wfs_pass *pass = &handle->pass;
    uint64_t size = handle->backing->layout.length;
    uint64_t to = pass->reached - pass->reached % STRIDE + LEAD;
    if (to <= pass->fetched || pass->fetched >= size)
        return;
    pass->fetched = to;
    if (from < to) {
        WFS_AUTOFREE char *path = path_of(handle, handle->node->name);
        fetch(mount_of(handle), (wfs_fetch){path, handle->node->link.hash, from, to}, size);
    }
    if (to >= size && handle->manifest && pass->order)
        fetch_successor(handle);
}

static bool has_idle_processors(const wfs_mount *mount)
{
    return mount->options->settings.tuning.fetchers || wfs_idle_processors() > mount->fetchers.most;
}

/* Returns what the walk was before. */
static struct wfs_walk step(const wfs_handle *handle)
{
    WFS_LOCK(&mount_of(handle)->walks.lock);
    struct wfs_walk *walk = walk_of(handle);
    struct wfs_walk before = *walk;
    *walk = (struct wfs_walk){walk->key, handle->node->content.number};
    return before;
}

void wfs_ahead_opened(wfs_handle *handle, int flags)
{
    wfs_mount *mount = mount_of(handle);
    wfs_pass *pass = &handle->pass;
    pass->is_watched = mount->fetchers.most && !mount->top.store && handle->backing &&
                       !handle->backing->id && handle->backing->layout.length >= MIN_WALKED &&
                       !(flags & (O_DIRECT | WFS_FETCHER_FLAG));
    if (!pass->is_watched || !handle->manifest)
        return;
    uint32_t number = handle->node->content.number;
    struct wfs_walk before = step(handle);
    if (!before.is_finished || before.tensor == number || !has_idle_processors(mount))
        return;
    sibling next;
    for (int order = BY_POSITION; order <= BY_INODE && !pass->order; order++)
        if (find_successor(handle, before.tensor, order, &next) && next.number == number)
            pass->order = order;
    top_up(handle, before.prepared == number + 1 ? LEAD : 0);
}

static void finish(const wfs_handle *handle)
{
    WFS_LOCK(&mount_of(handle)->walks.lock);
    struct wfs_walk *walk = walk_of(handle);
    walk->is_finished |= walk->tensor == handle->node->content.number;
}

void wfs_ahead_reading(wfs_handle *handle, uint64_t offset, uint64_t size)
{
    if (mount_of(handle)->top.store)
        wfs_announce_ahead(&handle->sequences, &handle->backing->layout,
                           handle->node->kind == WFS_NODE_TENSOR, offset, size);
    wfs_pass *pass = &handle->pass;
    if (!pass->is_watched)
        return;
    WFS_LOCK(&handle->lock);
    if (offset + NEAR < pass->reached || offset > wfs_max(pass->reached, pass->fetched) + NEAR)
        pass->start = pass->reached = offset, pass->bytes = pass->fetched = 0;
    pass->reached = wfs_max(pass->reached, offset + size);
    pass->bytes += size;
    uint64_t length = handle->backing->layout.length;
    bool is_dense = pass->bytes >= wfs_min(MIN_RUN, length - length / 4) &&
                    pass->bytes > (pass->reached - pass->start) / 2;
    if (handle->manifest && pass->reached >= length && (pass->fetched || is_dense))
        finish(handle);
    if (pass->fetched || (is_dense && has_idle_processors(mount_of(handle))))
        top_up(handle, wfs_max(pass->fetched, wfs_round_up(pass->reached, SHARE)));
}

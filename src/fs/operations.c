/* One function an operation, each with one reply. The mount is read-only, so the kernel itself
 * answers every change with EROFS. */
#include "fs/operations.h"

#include <string.h>
#include <sys/statvfs.h>

#include "core/clock.h"
#include "fs/attributes.h"

/* The kernel's default of 12 lets a dozen stalled reads block every healthy file. */
#define BACKGROUND_REQUESTS 512

static wfs_mount *mount_of(fuse_req_t request)
{
    return fuse_req_userdata(request);
}

static wfs_node *node_of(fuse_req_t request, fuse_ino_t id)
{
    return id == FUSE_ROOT_ID ? mount_of(request)->root : wfs_pointer(id);
}

/* On ESTALE the kernel looks the path up again, and that must find the new version. */
static void reply_failure(fuse_req_t request, const wfs_node *node, int result)
{
    if (result == -ESTALE)
        node->folder->stale = true;
    fuse_reply_err(request, -result);
}

static void init(void *context, struct fuse_conn_info *connection)
{
    wfs_mount *mount = context;
    mount->is_greeting = true;
    /* Some names take parsing to look up, which must not hold up their siblings. */
    connection->want |= connection->capable & FUSE_CAP_PARALLEL_DIROPS;
    connection->max_background = BACKGROUND_REQUESTS;
    connection->congestion_threshold = BACKGROUND_REQUESTS * 3 / 4;
    wfs_passthrough_negotiate(&mount->passthrough, connection, mount->directory);
}

static double attribute_timeout(const wfs_node *node)
{
    return node->content.slot && !node->view->mirrors ? WFS_FOR_GOOD
                                                      : node->folder->mount->options->refresh;
}

static double entry_timeout(const wfs_directory *directory)
{
    double left = directory->expires - wfs_now();
    return left > 0 ? left : 0;
}

static int make_entry(const wfs_directory *directory, size_t position,
                      struct fuse_entry_param *entry)
{
    wfs_node *node;
    wfs_error error;
    WFS_TRY(wfs_directory_enter(directory, position, &node, &error));
    int result = wfs_node_stat(node, &entry->attr, &error);
    if (result < 0) {
        wfs_node_forget(node, 1);
        return result;
    }
    entry->ino = (uintptr_t)node;
    entry->attr_timeout = attribute_timeout(node);
    entry->entry_timeout = entry_timeout(directory);
    return 0;
}

static void lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    wfs_node *node = node_of(request, parent);
    WFS_AUTO(wfs_directory) directory = {0};
    wfs_error error;
    int result = wfs_directory_open(&directory, node, &error);
    ptrdiff_t position = result < 0 ? result : wfs_directory_find(&directory, name);
    struct fuse_entry_param entry = {0};
    /* A missing name is not cached: there is no bound on how many can be asked for. */
    result = position < 0 ? (int)position : make_entry(&directory, (size_t)position, &entry);
    if (result < 0)
        reply_failure(request, node, result);
    else if (fuse_reply_entry(request, &entry) == -ENOENT)
        wfs_node_forget(wfs_pointer(entry.ino), 1);
}

static void forget(fuse_req_t request, fuse_ino_t id, uint64_t count)
{
    wfs_node_forget(node_of(request, id), count);
    fuse_reply_none(request);
}

static void getattr(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    wfs_node *node = node_of(request, id);
    struct stat status = wfs_attributes(node);
    wfs_backing_follow(node, &status);
    fuse_reply_attr(request, &status, attribute_timeout(node));
}

static void open_node(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    wfs_node *node = node_of(request, id);
    wfs_handle *handle;
    wfs_error error;
    int result = (file->flags & O_ACCMODE) == O_RDONLY
                     ? wfs_handle_open(node, request, &handle, &error)
                     : -EROFS;
    if (result < 0) {
        reply_failure(request, node, result);
        return;
    }
    file->fh = (uintptr_t)handle;
    file->keep_cache = node->content.slot != NULL;
    file->cache_readdir = node->kind == WFS_NODE_CHECKPOINT;
    file->noflush = 1;
    if (handle->backing && handle->backing->id)
        wfs_passthrough_apply(file, handle->backing->id);
    if (fuse_reply_open(request, file) == -ENOENT)
        wfs_handle_close(handle);
}

static void release(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    wfs_handle_close(wfs_handle_of(file));
    fuse_reply_err(request, 0);
}

/* The bytes pass through a buffer, rather than from a mapping, so that the source can be checked
 * for a change after they were read and before anyone sees them. */
static void read_file(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
                      struct fuse_file_info *file)
{
    wfs_mount *mount = mount_of(request);
    wfs_handle *handle = wfs_handle_of(file);
    WFS_AUTOPTR(wfs_buffer) buffer = wfs_buffer_take(&mount->buffers, size);
    wfs_error error;
    ssize_t result = buffer ? wfs_handle_read(handle, (uint64_t)offset, buffer, size, &error)
                            : wfs_fail_memory(&error);
    if (result < 0) {
        if (!atomic_exchange(&handle->has_logged, true))
            wfs_log("%s", error.message);
        mount->errors++;
        fuse_reply_err(request, EIO);
        return;
    }
    mount->reads++;
    mount->read_bytes += (size_t)result;
    fuse_reply_buf(request, buffer->bytes, (size_t)result);
}

typedef struct page {
    fuse_req_t request;
    bool plus;
    char *bytes;
    size_t size;
    size_t used;
} page;

/* Positions 0 and 1 are "." and "..". Returns false once the page is full. */
static bool add_position(page *p, const wfs_directory *directory, size_t position)
{
    const wfs_node *node = directory->node;
    wfs_child child = {{'.', position == 1 ? '.' : '\0'}, WFS_NODE_FOLDER, .costly = true};
    if (position >= 2 && !wfs_directory_child(directory, position - 2, &child))
        return true;
    struct fuse_entry_param entry = {0};
    size_t room = p->size - p->used;
    size_t needed = p->plus ? fuse_add_direntry_plus(p->request, NULL, 0, child.name, &entry, 0)
                            : fuse_add_direntry(p->request, NULL, 0, child.name, &entry.attr, 0);
    if (needed > room)
        return false;
    if (!p->plus || child.costly || make_entry(directory, position - 2, &entry) < 0) {
        bool is_file = child.kind == WFS_NODE_FILE || child.kind == WFS_NODE_TENSOR;
        entry.attr.st_mode = is_file ? S_IFREG : S_IFDIR;
        entry.attr.st_ino = position == 0   ? node->link.hash
                            : position == 1 ? node->parent_inode
                                            : wfs_node_inode(node, child.name);
    }
    char *at = p->bytes + p->used;
    off_t next = (off_t)position + 1;
    p->used += p->plus ? fuse_add_direntry_plus(p->request, at, room, child.name, &entry, next)
                       : fuse_add_direntry(p->request, at, room, child.name, &entry.attr, next);
    return true;
}

static int fill_page(page *p, wfs_handle *handle, size_t position)
{
    WFS_LOCK(&handle->lock);
    /* After rewinddir, the listing is of the present. */
    if (position == 0 && handle->has_been_read) {
        wfs_error error;
        WFS_AUTO(wfs_directory) fresh = {0};
        WFS_TRY(wfs_directory_open(&fresh, handle->node, &error));
        wfs_directory_clear(&handle->directory);
        handle->directory = fresh;
        fresh.snapshot = NULL;
    }
    handle->has_been_read = true;
    while (position < handle->directory.count + 2 && add_position(p, &handle->directory, position))
        position++;
    return 0;
}

static void list(fuse_req_t request, size_t size, off_t offset, wfs_handle *handle, bool plus)
{
    WFS_AUTOFREE char *bytes = malloc(size);
    page p = {request, plus, bytes, size};
    int result = bytes ? fill_page(&p, handle, (size_t)offset) : -ENOMEM;
    if (result < 0)
        reply_failure(request, handle->node, result);
    else
        fuse_reply_buf(request, bytes, p.used);
}

static void list_names(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
                       struct fuse_file_info *file)
{
    list(request, size, offset, wfs_handle_of(file), false);
}

static void list_entries(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
                         struct fuse_file_info *file)
{
    list(request, size, offset, wfs_handle_of(file), true);
}

/* The space in use on SOURCE's file system, and none free: nothing can be written here. */
static void report_space(fuse_req_t request, fuse_ino_t id)
{
    struct statvfs source = {.f_frsize = 4096};
    statvfs(mount_of(request)->directory, &source);
    fuse_reply_statfs(request, &(struct statvfs){.f_bsize = source.f_frsize,
                                                 .f_frsize = source.f_frsize,
                                                 .f_blocks = source.f_blocks - source.f_bfree,
                                                 .f_namemax = NAME_MAX});
}

static void reply_xattr(fuse_req_t request, int result, const wfs_text *text, size_t size)
{
    if (result < 0 || text->failed)
        fuse_reply_err(request, result < 0 ? -result : ENOMEM);
    else if (size == 0)
        fuse_reply_xattr(request, text->length);
    else if (size < text->length)
        fuse_reply_err(request, ERANGE);
    else
        fuse_reply_buf(request, text->data, text->length);
}

static void get_xattr(fuse_req_t request, fuse_ino_t id, const char *name, size_t size)
{
    WFS_AUTO(wfs_text) value = {0};
    reply_xattr(request, wfs_xattr_get(node_of(request, id), name, &value), &value, size);
}

static void list_xattr(fuse_req_t request, fuse_ino_t id, size_t size)
{
    WFS_AUTO(wfs_text) names = {0};
    wfs_xattr_list(node_of(request, id), &names);
    reply_xattr(request, 0, &names, size);
}

const struct fuse_lowlevel_ops wfs_operations = {
    .init = init,
    .lookup = lookup,
    .forget = forget,
    .getattr = getattr,
    .open = open_node,
    .read = read_file,
    .release = release,
    .opendir = open_node,
    .readdir = list_names,
    .readdirplus = list_entries,
    .releasedir = release,
    .statfs = report_space,
    .getxattr = get_xattr,
    .listxattr = list_xattr,
    .ioctl = wfs_ioctl,
};

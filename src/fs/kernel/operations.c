/* One function an operation, each with one reply. The mount is read-only, so the kernel itself
 * answers every change with EROFS. */
#include "fs/kernel/operations.h"

#include <assert.h>

#include "base/clock.h"
#include "base/log.h"
#include "fs/tree/ahead.h"
#include "fs/tree/attributes.h"
#include "source/interrupt.h"

/* As many as the kernel allows. Stalled reads that take them all would block every healthy file. */
#define BACKGROUND_REQUESTS 65535

static wfs_mount *mount_of(fuse_req_t request)
{
    return fuse_req_userdata(request);
}

static wfs_node *node_of(fuse_req_t request, fuse_ino_t id)
{
    return id == FUSE_ROOT_ID ? mount_of(request)->root : wfs_pointer(id);
}

int wfs_request_begin(wfs_request *request, fuse_req_t kernel)
{
    wfs_node *node = request->node;
    request->mount = node->folder->mount;
    if (!request->subject)
        request->subject = node->content.parsed ? (uintptr_t)node->content.parsed : (uintptr_t)node;
    if (request->handle)
        wfs_handle_ref(request->handle);
    else
        wfs_node_ref(node);
    return wfs_request_enter(request, &request->mount->requests, kernel);
}

void wfs_request_clear(wfs_request *request)
{
    if (request->handle)
        wfs_handle_unref(request->handle);
    else
        wfs_node_forget(request->node, 1);
    wfs_request_leave(request);
}

/* True if the caller is to reply; a failure is replied to here. On ESTALE the kernel looks the path
 * up again, and that must find the new version. */
static bool claim_for(wfs_request *request, int result)
{
    if (result == -ESTALE)
        request->node->folder->stale = true;
    fuse_req_t kernel = wfs_request_claim(request);
    if (kernel && result < 0)
        fuse_reply_err(kernel, -result);
    return kernel && result >= 0;
}

static void init(void *context, struct fuse_conn_info *connection)
{
    wfs_mount *mount = context;
    mount->is_greeting = true;
    /* Some names take parsing to look up, which must not hold up their siblings. */
    connection->want |= connection->capable & FUSE_CAP_PARALLEL_DIROPS;
    connection->max_background = BACKGROUND_REQUESTS;
    connection->congestion_threshold = BACKGROUND_REQUESTS * 3 / 4;
}

static double attribute_timeout(const wfs_node *node)
{
    return node->content.parsed && !node->view->mirrors ? WFS_FOR_GOOD
                                                        : node->folder->mount->options->refresh;
}

static double entry_timeout(const wfs_directory *directory)
{
    double left = directory->expires - wfs_now();
    return left > 0 ? left : 0;
}

static int make_entry(const wfs_directory *directory, const wfs_child *child,
                      struct fuse_entry_param *entry)
{
    wfs_node *node;
    wfs_error error;
    WFS_TRY(wfs_directory_enter(directory, child, &node, &error));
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

/* Waits for as long as NAME is pending. */
static int find_entry(wfs_request *request, const char *name, struct fuse_entry_param *entry)
{
    do {
        WFS_AUTO(wfs_directory) directory = {0};
        wfs_error error;
        WFS_TRY(wfs_directory_open(&directory, request->node, &error));
        /* A missing name is not cached: there is no bound on how many can be asked for. */
        wfs_child child;
        if (!wfs_directory_find(&directory, name, &child))
            return -ENOENT;
        if (!child.is_pending)
            return make_entry(&directory, &child, entry);
        wfs_sleep(WFS_POLL_PERIOD);
    } while (!wfs_request_is_unwanted(request));
    return -EINTR;
}

static void lookup(fuse_req_t kernel, fuse_ino_t parent, const char *name)
{
    wfs_node *node = node_of(kernel, parent);
    WFS_AUTO(wfs_request) request = {
        .node = node, .subject = node->content.parsed ? 0 : wfs_node_inode(node, name)};
    struct fuse_entry_param entry = {0};
    int result = wfs_request_begin(&request, kernel);
    if (result == 0)
        result = find_entry(&request, name, &entry);
    bool is_taken = claim_for(&request, result) && fuse_reply_entry(kernel, &entry) != -ENOENT;
    if (result == 0 && !is_taken)
        wfs_node_forget(wfs_pointer(entry.ino), 1);
}

static void forget(fuse_req_t request, fuse_ino_t id, uint64_t count)
{
    wfs_node_forget(node_of(request, id), count);
    fuse_reply_none(request);
}

/* Attributes take no reading, so they do not queue behind the checkpoint's stalled reads. */
static wfs_request attribute_request(fuse_req_t kernel, fuse_ino_t id)
{
    return (wfs_request){.node = node_of(kernel, id), .subject = id};
}

static void getattr(fuse_req_t kernel, fuse_ino_t id, struct fuse_file_info *file)
{
    WFS_AUTO(wfs_request) request = attribute_request(kernel, id);
    struct stat status;
    wfs_error error;
    int result = wfs_request_begin(&request, kernel);
    if (result == 0)
        result = wfs_node_stat(request.node, &status, &error);
    if (claim_for(&request, result))
        fuse_reply_attr(kernel, &status, attribute_timeout(request.node));
}

static int reply_open(fuse_req_t kernel, struct fuse_file_info *file, const wfs_handle *handle)
{
    assert(handle);
    if (handle->backing && handle->backing->id)
        return wfs_passthrough_reply(kernel, file, handle->backing->id);
    return fuse_reply_open(kernel, file);
}

static void open_node(fuse_req_t kernel, fuse_ino_t id, struct fuse_file_info *file)
{
    wfs_node *node = node_of(kernel, id);
    WFS_AUTO(wfs_request) request = {.node = node};
    wfs_handle *handle = NULL;
    wfs_error error;
    int result = wfs_request_begin(&request, kernel);
    if (result == 0 && (file->flags & O_ACCMODE) != O_RDONLY)
        result = -EROFS;
    if (result == 0)
        result = wfs_handle_open(&request, &handle, &error);
    file->fh = (uintptr_t)handle;
    file->keep_cache = node->content.parsed != NULL;
    file->cache_readdir = node->kind == WFS_NODE_CHECKPOINT;
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 11)
    file->noflush = 1;
#endif
    if (handle)
        wfs_ahead_opened(handle, file->flags);
    bool is_taken = claim_for(&request, result) && reply_open(kernel, file, handle) != -ENOENT;
    if (handle && !is_taken)
        wfs_handle_unref(handle);
}

/* Closing a source can stall too, so the reply comes first. */
static void release(fuse_req_t kernel, fuse_ino_t id, struct fuse_file_info *file)
{
    fuse_reply_err(kernel, 0);
    wfs_handle_unref(wfs_handle_of(file));
}

static ssize_t read_into(wfs_buffer *buffer, wfs_handle *handle, uint64_t offset, size_t size)
{
    wfs_counters *counters = &handle->node->folder->mount->service.table.counters;
    wfs_error error;
    ssize_t result =
        buffer ? wfs_handle_read(handle, offset, buffer, size, &error) : wfs_fail_memory(&error);
    if (result == -ECANCELED)
        return -EIO;
    if (result < 0) {
        if (!atomic_exchange(&handle->has_logged, true))
            wfs_log_failure("failed to read %s at byte %ju: %s", WFS_SIZE(size), (uintmax_t)offset,
                            error.message);
        counters->errors++;
        return -EIO;
    }
    counters->reads++;
    counters->read_bytes += (size_t)result;
    return result;
}

/* The bytes pass through a buffer, rather than from a mapping, so that the source can be checked
 * for a change after they were read and before anyone sees them. */
static void read_file(fuse_req_t kernel, fuse_ino_t id, size_t size, off_t offset,
                      struct fuse_file_info *file)
{
    wfs_handle *handle = wfs_handle_of(file);
    WFS_AUTO(wfs_request) request = {.node = handle->node, .handle = handle};
    ssize_t result = wfs_request_begin(&request, kernel);
    WFS_AUTOPTR(wfs_buffer) buffer = wfs_buffer_take(&request.mount->buffers, size);
    if (result == 0) {
        WFS_INTERRUPTIBLE(wfs_request_is_unwanted, &request);
        wfs_ahead_reading(handle, (uint64_t)offset, size);
        result = read_into(buffer, handle, (uint64_t)offset, size);
    }
    if (claim_for(&request, (int)result))
        fuse_reply_buf(kernel, buffer->bytes, (size_t)result);
}

typedef struct page {
    fuse_req_t request; /* libfuse asks for it, and does not look at it */
    bool plus;
    char *bytes;
    size_t size;
    size_t used;
} page;

static uint64_t inode_at(const wfs_node *node, size_t position, const char *name)
{
    if (position == 0)
        return node->link.hash;
    if (position == 1)
        return node->parent_inode;
    return wfs_node_inode(node, name);
}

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
    if (!p->plus || child.costly || make_entry(directory, &child, &entry) < 0) {
        bool is_file = child.kind == WFS_NODE_FILE || child.kind == WFS_NODE_TENSOR;
        entry.attr.st_mode = is_file ? S_IFREG : S_IFDIR;
        entry.attr.st_ino = inode_at(node, position, child.name);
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
        fresh = (wfs_directory){0};
    }
    handle->has_been_read = true;
    while (position < handle->directory.count + 2 && add_position(p, &handle->directory, position))
        position++;
    return 0;
}

static void list(fuse_req_t kernel, size_t size, off_t offset, wfs_handle *handle, bool plus)
{
    WFS_AUTO(wfs_request) request = {.node = handle->node, .handle = handle};
    WFS_AUTOFREE char *bytes = malloc(size);
    page p = {kernel, plus, bytes, size};
    int result = wfs_request_begin(&request, kernel);
    if (result == 0)
        result = bytes ? fill_page(&p, handle, (size_t)offset) : -ENOMEM;
    if (claim_for(&request, result))
        fuse_reply_buf(kernel, bytes, p.used);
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
    struct statvfs source = wfs_top_look(&mount_of(request)->top).space;
    fuse_reply_statfs(request, &(struct statvfs){.f_bsize = source.f_frsize,
                                                 .f_frsize = source.f_frsize,
                                                 .f_blocks = source.f_blocks - source.f_bfree,
                                                 .f_namemax = NAME_MAX});
}

/* The value of NAME, or with NULL the list of names. */
static void get_xattr(fuse_req_t kernel, fuse_ino_t id, const char *name, size_t size)
{
    WFS_AUTO(wfs_request) request = attribute_request(kernel, id);
    WFS_AUTO(wfs_text) text = {0};
    int result = wfs_request_begin(&request, kernel);
    if (result == 0 && name)
        result = wfs_xattr_get(request.node, name, &text);
    else if (result == 0)
        wfs_xattr_list(request.node, &text);
    if (result == 0 && text.failed)
        result = -ENOMEM;
    if (result == 0 && size && size < text.length)
        result = -ERANGE;
    if (!claim_for(&request, result))
        return;
    if (size)
        fuse_reply_buf(kernel, text.data, text.length);
    else
        fuse_reply_xattr(kernel, text.length);
}

static void list_xattr(fuse_req_t kernel, fuse_ino_t id, size_t size)
{
    get_xattr(kernel, id, NULL, size);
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

#include "fs/tree/handle.h"

#include "base/size.h"

/* Larger requests come from a raised read-ahead, which keeps several in flight. For smaller ones
 * the source's own read-ahead has to do that, so they are buffered. */
#define MIN_DIRECT_REPLY (256 * WFS_KIB)

void wfs_handle_destroy(void *handle, void *unused)
{
    wfs_handle *h = handle;
    wfs_backing_close(h->backing);
    wfs_directory_clear(&h->directory);
    wfs_document_unref(h->document);
    wfs_manifest_unref(h->manifest);
    wfs_node_forget(h->node, 1);
    free(h);
}

static int prepare(wfs_handle *h, wfs_request *request, wfs_error *error)
{
    wfs_node *node = h->node;
    if (node->content.ops)
        WFS_TRY(wfs_backing_open(request, &h->backing, error));
    else
        WFS_TRY(wfs_directory_open(&h->directory, node, error));
    if (node->kind == WFS_NODE_TENSOR || node->kind == WFS_NODE_CHECKPOINT)
        WFS_TRY(wfs_parsed_manifest(node->content.parsed, &h->manifest, error));
    return 0;
}

int wfs_handle_open(wfs_request *request, wfs_handle **handle, wfs_error *error)
{
    wfs_node *node = request->node;
    wfs_handle *h = malloc(sizeof(*h));
    if (!h)
        return wfs_fail_memory(error);
    *h = (wfs_handle){.link.hash = wfs_hash_number(0, (uintptr_t)h),
                      .node = wfs_node_ref(node),
                      .sequences.lock = PTHREAD_MUTEX_INITIALIZER,
                      .lock = PTHREAD_MUTEX_INITIALIZER};
    int result = prepare(h, request, error);
    if (result == 0 && !wfs_set_intern(&node->folder->mount->handles, &h->link, NULL))
        result = wfs_fail_memory(error);
    if (result < 0)
        wfs_handle_destroy(h, NULL);
    else
        *handle = h;
    return result;
}

static ssize_t read_version(const wfs_handle *h, uint64_t offset, wfs_buffer *to, size_t size,
                            wfs_error *error)
{
    wfs_io io = h->node->folder->mount->options->settings.io;
    to->reading.io = io == WFS_IO_AUTO && size < MIN_DIRECT_REPLY ? WFS_IO_BUFFERED : io;
    size = wfs_min(size, wfs_sub_sat(h->backing->layout.length, offset));
    if (size)
        WFS_TRY(wfs_read_ranges(&h->backing->layout, offset, to->bytes, size, &to->reading, error));
    return (ssize_t)size;
}

static ssize_t read_present(const wfs_backing *backing, uint64_t offset, char *to, size_t size,
                            wfs_error *error)
{
    size_t got = 0;
    for (ssize_t n = 1; n && got < size; got += (size_t)n) {
        n = TEMP_FAILURE_RETRY(
            pread(backing->source_fd, to + got, size - got, (off_t)(offset + got)));
        if (n < 0)
            return wfs_fail(error, EIO, "%s: cannot read at byte %ju: %m",
                            wfs_source_path(backing->source), (uintmax_t)(offset + got));
    }
    return (ssize_t)got;
}

ssize_t wfs_handle_read(const wfs_handle *handle, uint64_t offset, wfs_buffer *to, size_t size,
                        wfs_error *error)
{
    ssize_t got = read_version(handle, offset, to, size, error);
    /* An unchanged file shows a change in place, as it does under passthrough. */
    wfs_source *followed = handle->backing->source;
    if (followed && got != (ssize_t)size && wfs_source_verify(followed, NULL) < 0)
        return read_present(handle->backing, offset, to->bytes, size, error);
    return got;
}

void wfs_handle_ref(wfs_handle *handle)
{
    wfs_set_ref(&handle->node->folder->mount->handles, &handle->link);
}

void wfs_handle_unref(wfs_handle *handle)
{
    if (wfs_set_unref(&handle->node->folder->mount->handles, &handle->link, 1))
        wfs_handle_destroy(handle, NULL);
}

#include "fs/handle.h"

void wfs_handle_destroy(void *handle, void *unused)
{
    wfs_handle *h = handle;
    wfs_layout_clear(&h->layout);
    wfs_directory_clear(&h->directory);
    wfs_text_clear(&h->document);
    free(h);
}

static int prepare(wfs_handle *h, wfs_error *error)
{
    const wfs_content *content = &h->node->content;
    if (!content->maker)
        return wfs_directory_open(&h->directory, h->node, error);
    WFS_TRY(content->maker->build(content, &h->layout, error));
    /* Another open may be holding a version that has been replaced, which this one must not get. */
    for (size_t i = 0; i < h->layout.source_count; i++)
        WFS_TRY(wfs_source_check_path(h->layout.sources[i], error));
    return wfs_layout_hold(&h->layout, error);
}

int wfs_handle_open(wfs_node *node, wfs_handle **handle, wfs_error *error)
{
    wfs_handle *h = malloc(sizeof(*h));
    if (!h)
        return wfs_fail_memory(error);
    *h = (wfs_handle){
        {.hash = wfs_hash_number(0, (uintptr_t)h)}, node, .lock = PTHREAD_MUTEX_INITIALIZER};
    int result = prepare(h, error);
    if (result == 0 && !wfs_set_intern(&node->folder->mount->handles, &h->link, NULL))
        result = wfs_fail_memory(error);
    if (result < 0)
        wfs_handle_destroy(h, NULL);
    else
        *handle = h;
    return result;
}

void wfs_handle_close(wfs_handle *handle)
{
    wfs_set_unref(&handle->node->folder->mount->handles, &handle->link, 1);
    wfs_handle_destroy(handle, NULL);
}

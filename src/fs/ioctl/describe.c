/* The ioctls that say what a file is: WFS_IOC_INFO, WFS_IOC_EXTENT and WFS_IOC_DESCRIBE. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "format/describe.h"
#include "fs/ioctl/call.h"
#include "fs/views/converted.h"

int wfs_call_info(wfs_call *call, wfs_error *error)
{
    const wfs_node *node = call->handle->node;
    struct wfs_ioc_info *info = &call->info;
    *info = (struct wfs_ioc_info){.abi = WFS_ABI_VERSION,
                                  .features = WFS_FEATURE_OMISSIONS | WFS_FEATURE_EXTENTS |
                                              WFS_FEATURE_PUBLISHING};
    if (wfs_settings_copy_plainly(&call->mount->service.devices.settings))
        info->features |= WFS_FEATURE_PLAIN_COPIES;
    info->header.version = node->content.parsed ? node->content.parsed->fileset->version : 0;
    const wfs_manifest *manifest;
    int result = wfs_call_manifest(call, true, &manifest, error);
    call->is_answer = result == -EINVAL;
    WFS_TRY(result);
    info->count = manifest->tensor_count;
    info->kind = WFS_KIND_CHECKPOINT;
    info->size = manifest->layout_size;
    if (node->kind == WFS_NODE_CHECKPOINT)
        return 0;
    const wfs_tensor *tensor = &manifest->tensors[node->content.number].info;
    info->kind = WFS_KIND_TENSOR;
    info->size = tensor->size;
    info->index = node->content.number;
    info->layout_offset = tensor->layout_offset;
    info->rank = tensor->rank;
    memcpy(info->shape, tensor->shape, tensor->rank * sizeof(uint64_t));
    snprintf(info->dtype, sizeof(info->dtype), "%s", tensor->dtype);
    return 0;
}

int wfs_call_extent(wfs_call *call, wfs_error *error)
{
    if (!call->handle->backing)
        return wfs_fail(error, EINVAL, "this request is for a regular file");
    const wfs_parsed *parsed = call->handle->node->content.parsed;
    if (call->header.version && call->header.version != parsed->fileset->version)
        return wfs_fail(error, ESTALE, "%s: the request is for another version; ask WFS_IOC_INFO",
                        parsed->fileset->name);
    const wfs_layout *layout = &call->handle->backing->layout;
    struct wfs_ioc_extent *extent = &call->extent;
    uint64_t at = extent->offset;
    size_t index = wfs_layout_seek(layout, at);
    const wfs_range *range = index < layout->range_count ? &layout->ranges[index] : NULL;
    if (!range || range->offset > at) {
        uint64_t gap_end = range ? range->offset : layout->length;
        *extent = (struct wfs_ioc_extent){call->header, at, wfs_sub_sat(gap_end, at)};
        return 0;
    }
    *extent = (struct wfs_ioc_extent){call->header, range->offset, range->length};
    bool is_packed =
        call->header.flags & WFS_IOC_EXTENT_PACKED && wfs_range_only_unpacks(layout, range);
    wfs_source *source = layout->sources[range->source];
    /* Only bytes that a local file stores are of use to the caller, who otherwise reads them from
     * the mount. */
    if ((range->decoder != WFS_PLAIN && !is_packed) || !wfs_source_is_local(source))
        return 0;
    /* The answer has no ctime, by which the caller could see a rewrite that kept the mtime. */
    if (wfs_source_verify(source, error) < 0)
        return -ESTALE;
    const char *path = wfs_source_path(source);
    if (snprintf(extent->source, sizeof(extent->source), "%s", path) >= PATH_MAX)
        return wfs_fail(error, ENAMETOOLONG, "%s: the path is too long", path);
    const wfs_stamp *stamp = wfs_source_stamp(source);
    extent->source_offset = range->from;
    if (is_packed) {
        const wfs_decoder *decoder = &layout->decoders[range->decoder];
        extent->source_offset += wfs_decoder_original_offset(decoder);
        extent->original_size = wfs_decoder_original_size(decoder);
    }
    extent->source_device = stamp->device;
    extent->source_inode = stamp->inode;
    extent->source_size = stamp->size;
    extent->source_seconds = stamp->seconds;
    extent->source_nanoseconds = stamp->nanoseconds;
    return 0;
}

/* The checkpoint in its folder that NODE stands for; "" for a directory that holds none. */
static int name_checkpoint(const wfs_node *node, wfs_text *out, wfs_error *error)
{
    const wfs_parsed *parsed = node->content.parsed;
    assert(node->view || !parsed);
    if (parsed && !node->view->mirrors) {
        wfs_text_puts(out, parsed->fileset->name);
        return 0;
    }
    WFS_AUTOPTR(wfs_snapshot) snapshot = NULL;
    WFS_TRY(wfs_folder_snapshot(node->folder, &snapshot, NULL, error));
    const wfs_catalog *catalog = &snapshot->catalog;
    if (!parsed && !wfs_catalog_has_model(catalog))
        return 0;
    ptrdiff_t found = parsed ? wfs_catalog_owner(catalog, parsed->fileset->files[0].name, error)
                             : wfs_catalog_choose(catalog, error);
    if (found < 0)
        return (int)found;
    wfs_text_puts(out, catalog->filesets[found]->name);
    return 0;
}

/* The caller opens the result itself, so the kernel checks its right to every directory. */
static int describe_location(const wfs_node *node, wfs_text *out, wfs_error *error)
{
    bool in_checkpoint = node->kind == WFS_NODE_CHECKPOINT || node->kind == WFS_NODE_TENSOR;
    /* On ENOTTY a client reads the path as it would on any other file system. */
    if (wfs_is_partly_converted(&node->content))
        return wfs_fail(error, ENOTTY,
                        "this conversion of %s has other tensors than that, so it is only a file",
                        node->content.parsed->fileset->name);
    if (node->content.parsed && node->view->mirrors &&
        wfs_rank_file_name(node->content.parsed->fileset->name, NULL))
        return wfs_fail(error, ENOTTY, "%s has one rank's pieces, so it is only a file",
                        node->content.parsed->fileset->name);
    if (node->view == &wfs_tensors_view) {
        wfs_text_puts(out, in_checkpoint ? "." : "./");
        return in_checkpoint ? 0 : name_checkpoint(node, out, error);
    }
    if (node->view)
        wfs_text_puts(out, in_checkpoint ? "../../" : "../");
    for (const wfs_folder *folder = node->folder; folder->parent; folder = folder->parent)
        wfs_text_puts(out, "../");
    wfs_text_printf(out, "%s/%s", wfs_tensors_view.name, node->folder->path);
    return name_checkpoint(node, out, error);
}

static int write_document(void *context, wfs_text *out, wfs_error *error)
{
    wfs_call *call = context;
    const wfs_node *node = call->handle->node;
    uint32_t subject = call->describe.subject;
    if (subject == WFS_DESCRIBE_LOCATION) {
        call->is_answer = true;
        return describe_location(node, out, error);
    }
    if (subject == WFS_DESCRIBE_STATUS) {
        wfs_server_sweep(call->mount->service.server);
        wfs_status_describe(call->mount, wfs_call_is_owner(call), out);
        return 0;
    }
    const wfs_manifest *manifest = call->handle->manifest;
    if (subject == WFS_DESCRIBE_META)
        wfs_parsed_describe(node->content.parsed, out);
    else if (subject == WFS_DESCRIBE_TENSORS)
        wfs_describe_records(out, manifest);
    else if (subject == WFS_DESCRIBE_OMISSIONS)
        for (size_t i = 0; i < manifest->omission_count; i++)
            wfs_text_add(out, manifest->omissions[i], strlen(manifest->omissions[i]) + 1);
    else
        wfs_text_puts(out,
                      wfs_source_path(manifest->index ? manifest->index : manifest->sources[0]));
    return 0;
}

static int take_snapshot(wfs_call *call, wfs_document **document, wfs_error *error)
{
    uint32_t subject = call->describe.subject;
    const wfs_manifest *manifest = NULL;
    if (subject < WFS_DESCRIBE_STATUS || subject > WFS_DESCRIBE_OMISSIONS)
        return wfs_fail(error, EINVAL, "the subject %u is unknown", subject);
    if (subject != WFS_DESCRIBE_STATUS && subject != WFS_DESCRIBE_LOCATION)
        WFS_TRY(wfs_call_manifest(call, false, &manifest, error));
    return wfs_document_get(&call->mount->documents, manifest, subject, write_document, call,
                            document, error);
}

int wfs_call_describe(wfs_call *call, wfs_error *error)
{
    struct wfs_ioc_describe *page = &call->describe;
    wfs_handle *handle = call->handle;
    WFS_LOCK(&handle->lock);
    if (page->offset == 0) {
        wfs_document_unref(WFS_STEAL(handle->document));
        WFS_TRY(take_snapshot(call, &handle->document, error));
    }
    const wfs_document *document = handle->document;
    if (!document || document->subject != page->subject || page->offset > document->text.length)
        return wfs_fail(error, EINVAL,
                        "a document is read from offset 0 to its end, one at a time");
    page->total = document->text.length;
    page->length = (uint32_t)wfs_min(sizeof(page->data), page->total - page->offset);
    if (page->length)
        memcpy(page->data, document->text.data + page->offset, page->length);
    return 0;
}

#include "format/reader.h"

#include "base/path.h"
#include "base/size.h"
#include "format/files/file_name.h"

/* safetensors comes first: its length field can spell the start of any other format's magic. */
static const wfs_reader *const readers[] = {
    &wfs_safetensors_reader, &wfs_gguf_reader,  &wfs_distributed_reader,
    &wfs_torch_reader,       &wfs_numpy_reader, &wfs_onnx_reader,
};

const wfs_reader *wfs_reader_for(const wfs_head *head)
{
    for (size_t i = 0; i < WFS_COUNT(readers); i++)
        if (readers[i]->recognises(head))
            return readers[i];
    return NULL;
}

const wfs_reader *wfs_reader_of(const char *path, const wfs_head *head)
{
    char ignored[NAME_MAX + 1];
    return wfs_derivation_name(wfs_path_name(path), ignored) ? &wfs_derived_reader
                                                             : wfs_reader_for(head);
}

wfs_claim wfs_head_claim(const wfs_head *head)
{
    const wfs_reader *reader = wfs_reader_for(head);
    if (!reader)
        return WFS_CLAIM_NONE;
    return reader->claims ? reader->claims(head) : WFS_CLAIM_PRIMARY;
}

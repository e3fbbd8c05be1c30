#include "format/writer.h"

#include "format/files/file_name.h"

const wfs_writer *wfs_writer_for(const char *name)
{
    const char *extension = wfs_checkpoint_extension(name);
    if (extension && strcasecmp(extension, ".gguf") == 0)
        return &wfs_gguf_writer;
    return wfs_is_named_safetensors(name) ? &wfs_safetensors_writer : NULL;
}

const wfs_writer *wfs_writer_for_derivation(const char *name)
{
    char checkpoint[NAME_MAX + 1];
    return wfs_derivation_name(name, checkpoint) ? wfs_writer_for(checkpoint) : NULL;
}

int wfs_writer_check(const wfs_writer *writer, const wfs_manifest_tensor *stored, wfs_error *error)
{
    wfs_slice name = {stored->info.name, stored->info.name_length};
    const char *why = writer->refuses_name ? writer->refuses_name(name) : NULL;
    if (why)
        return wfs_fail(error, EIO, "tensor %.*s: %s", WFS_SLICE_ARGS(name), why);
    if (writer->has_dtype(stored))
        return 0;
    const char *other_cures = "";
    if (wfs_dtype_widens(stored->dtype)) {
        bool is_blocks = wfs_dtype_describe(stored->dtype)->block_elements > 1;
        other_cures = is_blocks ? "dequantize or " : "dequantize, cast or ";
    }
    return wfs_fail(error, EIO, "tensor %.*s is %s, a type that %s lacks; %sdrop it",
                    WFS_SLICE_ARGS(name), stored->info.dtype, writer->title, other_cures);
}

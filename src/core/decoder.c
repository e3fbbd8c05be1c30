#include "core/decoder.h"

#include "core/size.h"

int wfs_decoder_read(const wfs_decoder *decoder, wfs_source *source, uint64_t offset, void *to,
                     size_t length, wfs_error *error)
{
    uint64_t word = decoder->swap;
    uint64_t head = offset % word;
    size_t span = wfs_round_up(head + length, word);
    WFS_AUTOFREE char *stored = malloc(span);
    if (!stored)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_source_read(source, decoder->file_offset + offset - head, stored, span, error));
    for (size_t i = 0; i < length; i++)
        ((char *)to)[i] = stored[(head + i) ^ (word - 1)];
    return 0;
}

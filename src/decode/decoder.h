/* Checks a decoder, and reads what it gives. decoder_type.h says what a decoder is.
 *
 * Nothing here keeps a pointer past its call or takes a lock, so any thread may read. */
#pragma once

#include "decode/decoder_type.h"
#include "decode/extent.h"
#include "decode/widen.h"
#include "decode/words.h"

/* What the numbers of sources and operands refer to. */
typedef struct wfs_inputs {
    wfs_source *const *sources;
    size_t source_count;
    const wfs_operand *operands;
    size_t operand_count;
    struct wfs_unpacker *unpacker; /* one thread's; may be NULL */
} wfs_inputs;

/* Whether a decoder from anywhere can safely give LENGTH bytes at FROM, out of source number
 * SOURCE, if the operands are sound. */
bool wfs_decoder_is_sound(const wfs_decoder *decoder, const wfs_inputs *inputs, uint64_t source,
                          uint64_t from, uint64_t length);
bool wfs_operands_are_sound(const wfs_inputs *inputs);

/* The bytes that an element, or a block, has after the stages. */
size_t wfs_decoder_final_unit(const wfs_decoder *decoder);

/* Fills TO with LENGTH bytes from OFFSET in the decoder's output. INPUTS may be NULL for a
 * decoder without operands. */
int wfs_decoder_read(const wfs_decoder *decoder, const wfs_inputs *inputs, wfs_source *source,
                     uint64_t offset, void *to, size_t length, wfs_error *error);
int wfs_operand_read(const wfs_operand *operand, const wfs_inputs *inputs, uint64_t offset,
                     void *to, size_t length, wfs_error *error);

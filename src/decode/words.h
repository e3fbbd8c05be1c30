/* The stages that change elements in place: byte order, conjugation and negation. */
#pragma once

#include "decode/decoder_type.h"

/* Each is false if that cannot be done to the decoder's dtype. */
bool wfs_decoder_set_big_endian(wfs_decoder *decoder);
bool wfs_decoder_set_signs(wfs_decoder *decoder, bool conjugate, bool negate);

/* Applies those that DECODER asks for to COUNT elements, or blocks. */
void wfs_words_adjust(const wfs_decoder *decoder, uint8_t *bytes, size_t count);

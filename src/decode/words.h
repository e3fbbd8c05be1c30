/* The stages that change elements in place: byte order, conjugation and negation. */
#pragma once

#include "decode/decoder.h"

/* Applies those that DECODER asks for to COUNT elements, or blocks. */
void wfs_words_adjust(const wfs_decoder *decoder, uint8_t *bytes, size_t count);

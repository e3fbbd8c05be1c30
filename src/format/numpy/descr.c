#include "format/numpy/descr.h"

#include <ctype.h>

#include "format/numpy/npy.h"

#define MAX_ELEMENT WFS_MIB

/* The bytes that have an order, in an element of UNIT bytes. */
static uint64_t word_size(char kind, uint64_t unit)
{
    if (kind == 'V' || kind == 'S')
        return 1;
    if (kind == 'U')
        return 4;
    return kind == 'c' ? unit / 2 : unit;
}

/* Sizes a type that NumPy has and we have no name for: opaque bytes, strings, times, long doubles.
 * CODE is a letter, a count, and for a time its unit in brackets. */
static bool size_other_type(wfs_slice code, bool big_endian, wfs_decoder *decoder)
{
    if (code.length < 2 || code.length > 16 || !code.bytes[0] || !strchr("VSUMmfc", code.bytes[0]))
        return false;
    char kind = code.bytes[0];
    uint64_t count = 0;
    size_t at = 1;
    for (; at < code.length && isdigit((unsigned char)code.bytes[at]); at++)
        count = count * 10 + (uint64_t)(code.bytes[at] - '0');
    for (; at < code.length; at++) {
        char c = code.bytes[at];
        if (tolower(kind) != 'm' || !(isalnum((unsigned char)c) || c == '[' || c == ']'))
            return false;
    }
    uint64_t unit = kind == 'U' ? count * 4 : count;
    uint64_t word = word_size(kind, unit);
    if (unit > MAX_ELEMENT || !word || word > 16 || unit % word)
        return false;
    decoder->unit = (uint32_t)unit;
    decoder->word = big_endian && word > 1 ? (uint8_t)word : 0;
    return true;
}

bool wfs_npy_choose_dtype(wfs_slice descr, wfs_tensor_spec *spec, wfs_decoder *decoder)
{
    wfs_slice code = descr;
    bool big_endian = code.length && code.bytes[0] == '>';
    if (code.length && code.bytes[0] && strchr("<>|=", code.bytes[0]))
        code = (wfs_slice){code.bytes + 1, code.length - 1};
    spec->dtype = wfs_npy_dtype(code);
    spec->dtype_name = code;
    /* ml_dtypes writes float8_e5m2 as "f1", which NumPy itself cannot read. */
    spec->numpy_dtype = !spec->dtype && !wfs_slice_is(code, "f1");
    *decoder = wfs_decoder_new((wfs_extent){0}, spec->dtype);
    if (!spec->dtype)
        return size_other_type(code, big_endian, decoder);
    return !big_endian || wfs_decoder_set_big_endian(decoder);
}

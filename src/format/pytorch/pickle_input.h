/* The bytes that pickles are read from, in order. An array's bytes are passed over unread, so a
 * pickle may be of any size. */
#pragma once

#include "format/builder.h"
#include "format/io/stream.h"

/* Borrows the builder, and owns `buffer`. Offsets count from the start of the extent. */
typedef struct wfs_pickle_input {
    const wfs_builder *builder;
    wfs_extent extent;
    uint64_t at;
    uint64_t end;
    bool is_roomy;         /* the higher limits of a distributed checkpoint's metadata apply */
    uint64_t instructions; /* of all its pickles */
    const char *window;
    uint64_t window_start;
    uint64_t window_end;
    char *buffer;
} wfs_pickle_input;

wfs_pickle_input wfs_pickle_input_of(const wfs_builder *builder, const wfs_region *region);
/* Borrows BYTES. */
wfs_pickle_input wfs_pickle_input_in_memory(const wfs_builder *builder, wfs_slice bytes);
void wfs_pickle_input_clear(wfs_pickle_input *input);

/* Fails unless LENGTH more bytes are there. */
int wfs_pickle_require(const wfs_pickle_input *input, uint64_t length, wfs_error *error);
/* Moves past LENGTH bytes, and copies them to TO unless that is NULL. */
int wfs_pickle_pass(wfs_pickle_input *input, uint64_t length, void *to, wfs_error *error);
int wfs_pickle_refill(wfs_pickle_input *input, size_t length, wfs_error *error);

/* Moves past a few bytes, which BYTES points to until the next call. */
static inline int wfs_pickle_take(wfs_pickle_input *input, size_t length, const char **bytes,
                                  wfs_error *error)
{
    if (!input->window || input->at + length > input->window_end)
        WFS_TRY(wfs_pickle_refill(input, length, error));
    *bytes = input->window + (input->at - input->window_start);
    input->at += length;
    return 0;
}

/* A layout without a header, and a descriptor for each of its sources, on a Unix socket.
 *
 * The receiver trusts nothing: what it returns reads only inside files that the sender could read,
 * whose versions it has seen for itself. Both give -EPIPE if the peer has gone. */
#pragma once

#include "layout/layout.h"

int wfs_layout_send(int socket, const wfs_layout *layout, wfs_error *error);
/* LAYOUT is empty, and is to be cleared even after a failure. */
int wfs_layout_receive(int socket, wfs_layout *layout, wfs_error *error);

/* What is sent: an outline, each source, the operands, the decoders, and the ranges. */
typedef struct wfs_wire_outline {
    uint64_t length;
    uint64_t source_count;
    uint64_t decoder_count;
    uint64_t range_count;
    uint64_t operand_count;
} wfs_wire_outline;

/* Comes with the descriptor, and is followed by the path, which serves only for messages. */
typedef struct wfs_wire_source {
    wfs_stamp stamp;
    uint64_t path_length;
} wfs_wire_source;

/* Sends or receives an array in packets that any socket has room for. */
int wfs_wire_put(int socket, const void *items, size_t count, size_t item_size, wfs_error *error);
/* Points the pointer at ARRAY to a block that the caller frees, even after a failure. It grows as
 * the items arrive, and has one zero byte after them. */
int wfs_wire_get(int socket, void *array, uint64_t count, size_t item_size, wfs_error *error);

/* The GPU allocations that a list of pieces goes to. */
#pragma once

#include "backend/cuda/gpu.h"

/* A piece, or as much of it as lies in one allocation. */
typedef struct wfs_part {
    wfs_piece piece;
    size_t allocation;
} wfs_part;

/* Owns its arrays. Zero is no destination. */
typedef struct wfs_destination {
    wfs_gpu_allocation *allocations; /* all on one GPU; none if every piece is empty */
    size_t count;
    wfs_part *parts; /* in the order of the pieces; none is empty */
    size_t part_count;
} wfs_destination;

void wfs_destination_clear(wfs_destination *destination);
/* EINVAL unless every piece lies wholly in memory of one and the same GPU. */
int wfs_destination_locate(wfs_destination *destination, const wfs_piece *pieces, size_t count,
                           wfs_error *error);

#include "format/boxes.h"

/* A prime. */
#define MODULUS (((uint64_t)1 << 61) - 1)

/* The terms of the corners at which boxes meet cancel. */
uint64_t wfs_box_sign(uint64_t sum, const wfs_box *box, size_t rank)
{
    uint64_t product = 1;
    for (size_t i = 0; i < rank; i++) {
        uint64_t start = wfs_hash_number(i, box->offsets[i]) % MODULUS;
        uint64_t end = wfs_hash_number(i, box->offsets[i] + box->sizes[i]) % MODULUS;
        product = (uint64_t)((unsigned __int128)product * (end + MODULUS - start) % MODULUS);
    }
    return (sum + product) % MODULUS;
}

bool wfs_box_place(wfs_pool *pool, const wfs_box *whole, const wfs_box *box, size_t rank,
                   uint64_t unit, wfs_data *part)
{
    uint64_t counts[WFS_MAX_RANK + 1];
    uint64_t steps[WFS_MAX_RANK + 1];
    wfs_shape_strides(whole->sizes, rank, false, steps);
    for (size_t i = 0; i < rank; i++) {
        counts[i] = box->sizes[i];
        steps[i] *= unit;
        part->at += box->offsets[i] * steps[i];
    }
    counts[rank] = unit;
    steps[rank] = 1;
    wfs_strides place;
    if (!wfs_strides_merge(&place, counts, steps, rank + 1))
        return false;
    if (!place.rank || (place.rank == 1 && place.steps[0] == 1))
        return true;
    if (place.steps[place.rank - 1] != 1) {
        if (place.rank == WFS_MAX_STRIDED_RANK)
            return false;
        place.counts[place.rank] = place.steps[place.rank] = 1;
        place.rank++;
    }
    return (part->place = wfs_pool_copy(pool, &place, sizeof(place))) != NULL;
}

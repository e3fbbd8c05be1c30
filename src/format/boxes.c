#include "format/boxes.h"

/* A prime. */
#define MODULUS (((uint64_t)1 << 61) - 1)

void wfs_tiling_clear(wfs_tiling *tiling)
{
    free(tiling->parts);
}

/* The boxes that fill a whole, and no others, have signatures that add up to its own: the terms of
 * the corners at which they meet cancel. */
static uint64_t signature_of(const wfs_box *box, size_t rank)
{
    uint64_t product = 1;
    for (size_t i = 0; i < rank; i++) {
        uint64_t start = wfs_hash_number(i, box->offsets[i]) % MODULUS;
        uint64_t end = wfs_hash_number(i, box->offsets[i] + box->sizes[i]) % MODULUS;
        product = (uint64_t)((unsigned __int128)product * (end + MODULUS - start) % MODULUS);
    }
    return product;
}

/* Makes the last dimension of PLACE a run of bytes. False if there is no room for that. */
static bool end_in_bytes(wfs_strides *place)
{
    if (!place->rank || place->steps[place->rank - 1] == 1)
        return true;
    if (place->rank == WFS_MAX_STRIDED_RANK)
        return false;
    place->counts[place->rank] = place->steps[place->rank] = 1;
    place->rank++;
    return true;
}

int wfs_tiling_add(wfs_tiling *t, const wfs_box *box, uint64_t unit, wfs_data part,
                   wfs_error *error)
{
    size_t rank = t->spec.rank;
    uint64_t counts[WFS_MAX_RANK + 1];
    uint64_t steps[WFS_MAX_RANK + 1];
    wfs_shape_strides(t->whole.sizes, rank, false, steps);
    for (size_t i = 0; i < rank; i++) {
        counts[i] = box->sizes[i];
        steps[i] *= unit;
        part.at += box->offsets[i] * steps[i];
    }
    counts[rank] = unit;
    steps[rank] = 1;
    wfs_strides place;
    if (!wfs_strides_merge(&place, counts, steps, rank + 1) || !end_in_bytes(&place))
        return wfs_builder_fail_tensor(t->builder, t->spec.name, error,
                                       "it is cut along more dimensions than the limit of %d",
                                       WFS_MAX_STRIDED_RANK - 1);
    if (place.rank > 1 &&
        !(part.place = wfs_pool_copy(&t->builder->manifest->pool, &place, sizeof(place))))
        return wfs_fail_memory(error);
    t->signatures = (t->signatures + signature_of(box, rank)) % MODULUS;
    return WFS_APPEND(t->parts, t->count, part) ? 0 : wfs_fail_memory(error);
}

bool wfs_tiling_is_filled(const wfs_tiling *t)
{
    return t->signatures == signature_of(&t->whole, t->spec.rank);
}

static int compare_parts(const void *a, const void *b)
{
    return wfs_compare(((const wfs_data *)a)->at, ((const wfs_data *)b)->at);
}

/* NULL when memory runs out. */
static const wfs_decoder *compose(const wfs_tiling *t)
{
    wfs_data *parts = t->parts;
    wfs_composite *composite =
        wfs_pool_new(&t->builder->manifest->pool, sizeof(*composite) + t->count * sizeof(*parts));
    if (!composite)
        return NULL;
    qsort(parts, t->count, sizeof(*parts), compare_parts);
    memcpy(composite->parts, parts, t->count * sizeof(*parts));
    composite->decoder = wfs_decoder_of_operation(WFS_OP_ASSEMBLE, WFS_DTYPE_UNKNOWN, t->spec.size);
    composite->decoder.operation.operand_count = t->count;
    uint64_t end = 0;
    for (size_t i = 0; i < t->count && !parts[i].place && parts[i].at == end; i++)
        end += parts[i].size;
    composite->is_consecutive = end == t->spec.size;
    return &composite->decoder;
}

int wfs_tiling_finish(wfs_tiling *t, wfs_error *error)
{
    wfs_tensor_spec *spec = &t->spec;
    wfs_spec_set_torch_shape(spec, t->whole.sizes);
    if (!t->count)
        return wfs_builder_tensor_in(t->builder, 0, spec, error);
    spec->decoder = t->parts->decoder;
    if (t->count > 1 && !(spec->decoder = compose(t)))
        return wfs_fail_memory(error);
    spec->source_offset = t->parts->source_offset;
    return wfs_builder_tensor_in(t->builder, t->parts->source, spec, error);
}

#include "service/identity.h"

#include <string.h>

#include "base/hash.h"

/* Field by field, since its padding may hold anything. */
static void add_decoder(wfs_text *key, const wfs_decoder *d)
{
    uint64_t rest[] = {d->start,  d->unit,  d->dtype,     d->word,          d->conjugate,
                       d->negate, d->widen, d->operation, d->first_operand, d->operand_count};
    wfs_text_add(key, &d->extent, sizeof(d->extent));
    wfs_text_add(key, &d->scaling, sizeof(d->scaling));
    wfs_text_add(key, &d->strides, sizeof(d->strides));
    wfs_text_add(key, rest, sizeof(rest));
}

static void add_operand(wfs_text *key, const wfs_operand *operand)
{
    uint64_t rest[] = {operand->source, operand->size, operand->at};
    add_decoder(key, &operand->decoder);
    wfs_text_add(key, &operand->place, sizeof(operand->place));
    wfs_text_add(key, rest, sizeof(rest));
}

int wfs_identity_of(wfs_identity *identity, const wfs_layout *layout, bool with_births,
                    wfs_error *error)
{
    wfs_text *key = &identity->key;
    uint64_t counts[] = {layout->length, layout->header_length, layout->range_count,
                         layout->source_count, layout->decoder_count};
    wfs_text_add(key, counts, sizeof(counts));
    if (layout->header_length)
        wfs_text_add(key, layout->header, layout->header_length);
    if (layout->range_count)
        wfs_text_add(key, layout->ranges, layout->range_count * sizeof(wfs_range));
    identity->births = with_births;
    for (size_t i = 0; i < layout->source_count; i++) {
        wfs_text_add(key, wfs_source_stamp(layout->sources[i]), sizeof(wfs_stamp));
        uint64_t birth = identity->births ? wfs_source_birth(layout->sources[i]) : 0;
        identity->births = birth ? wfs_hash_number(identity->births, birth) : 0;
    }
    for (size_t i = 0; i < layout->decoder_count; i++)
        add_decoder(key, &layout->decoders[i]);
    for (size_t i = 0; i < layout->operand_count; i++)
        add_operand(key, &layout->operands[i]);
    return key->failed ? wfs_fail_memory(error) : 0;
}

void wfs_identity_clear(wfs_identity *identity)
{
    wfs_text_clear(&identity->key);
}

bool wfs_identity_equal(const wfs_identity *a, const wfs_identity *b)
{
    return (!a->births || !b->births || a->births == b->births) && a->key.length == b->key.length &&
           memcmp(a->key.data, b->key.data, a->key.length) == 0;
}

#include "service/resident/identity.h"

#include <string.h>

#include "base/size.h"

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

static int add_age(wfs_identity *identity, wfs_source_age age, wfs_error *error)
{
    if (!WFS_APPEND(identity->ages, identity->age_count, age))
        return wfs_fail_memory(error);
    wfs_watch_ref(age.watch);
    return 0;
}

int wfs_identity_of(wfs_identity *identity, const wfs_layout *layout, wfs_error *error)
{
    wfs_text *key = &identity->key;
    uint64_t counts[] = {layout->length, layout->header_length, layout->range_count,
                         layout->source_count, layout->decoder_count};
    wfs_text_add(key, counts, sizeof(counts));
    if (layout->header_length)
        wfs_text_add(key, layout->header, layout->header_length);
    if (layout->range_count)
        wfs_text_add(key, layout->ranges, layout->range_count * sizeof(wfs_range));
    for (size_t i = 0; i < layout->source_count; i++) {
        wfs_stamp stamp = *wfs_source_stamp(layout->sources[i]);
        wfs_source_age age = {stamp.changed, wfs_source_watch(layout->sources[i])};
        WFS_TRY(add_age(identity, age, error));
        stamp.changed = 0;
        wfs_text_add(key, &stamp, sizeof(stamp));
    }
    for (size_t i = 0; i < layout->decoder_count; i++)
        add_decoder(key, &layout->decoders[i]);
    for (size_t i = 0; i < layout->operand_count; i++)
        add_operand(key, &layout->operands[i]);
    return key->failed ? wfs_fail_memory(error) : 0;
}

int wfs_identity_copy(wfs_identity *identity, const wfs_identity *original, wfs_error *error)
{
    for (size_t i = 0; i < original->age_count; i++)
        WFS_TRY(add_age(identity, original->ages[i], error));
    wfs_text_add(&identity->key, original->key.data, original->key.length);
    return identity->key.failed ? wfs_fail_memory(error) : 0;
}

void wfs_identity_clear(wfs_identity *identity)
{
    wfs_text_clear(&identity->key);
    for (size_t i = 0; i < identity->age_count; i++)
        wfs_watch_unref(identity->ages[i].watch);
    free(identity->ages);
}

static bool have_same_key(const wfs_identity *a, const wfs_identity *b)
{
    return a->key.length == b->key.length && memcmp(a->key.data, b->key.data, a->key.length) == 0;
}

static bool is_same_age(const wfs_source_age *a, const wfs_source_age *b)
{
    if (a->watch && b->watch)
        return a->watch == b->watch;
    return a->changed == b->changed;
}

bool wfs_identity_equal(const wfs_identity *a, const wfs_identity *b)
{
    if (!have_same_key(a, b))
        return false;
    for (size_t i = 0; i < a->age_count; i++)
        if (!is_same_age(&a->ages[i], &b->ages[i]))
            return false;
    return true;
}

bool wfs_identity_is_outdated(const wfs_identity *old, const wfs_identity *present)
{
    if (!have_same_key(old, present))
        return false;
    for (size_t i = 0; i < old->age_count; i++)
        if (!is_same_age(&old->ages[i], &present->ages[i]) &&
            old->ages[i].changed < present->ages[i].changed)
            return true;
    return false;
}

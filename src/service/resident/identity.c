#include "service/resident/identity.h"

#include <string.h>

#include "base/size.h"

/* Ranges, decoders and operands go into the key as their bytes, so nothing in them can be missed.
 * A layout's own members are listed by hand, here and in layout/wire.c. */
_Static_assert(sizeof(wfs_layout) == 14 * sizeof(uint64_t) + sizeof(wfs_table),
               "a new member that decides a layout's bytes must go into its identity");

static void add_array(wfs_text *key, const void *items, uint64_t count, size_t item_size)
{
    wfs_text_add(key, &count, sizeof(count));
    if (count)
        wfs_text_add(key, items, count * item_size);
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
    wfs_text_add(key, &layout->length, sizeof(layout->length));
    add_array(key, layout->header, layout->header_length, 1);
    add_array(key, layout->ranges, layout->range_count, sizeof(wfs_range));
    add_array(key, layout->decoders, layout->decoder_count, sizeof(wfs_decoder));
    add_array(key, layout->operands, layout->operand_count, sizeof(wfs_operand));
    for (size_t i = 0; i < layout->source_count; i++) {
        wfs_stamp stamp = *wfs_source_stamp(layout->sources[i]);
        wfs_source_age age = {stamp.changed, wfs_source_watch(layout->sources[i])};
        WFS_TRY(add_age(identity, age, error));
        stamp.changed = 0;
        wfs_text_add(key, &stamp, sizeof(stamp));
    }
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

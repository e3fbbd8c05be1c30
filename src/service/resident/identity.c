#include "service/resident/identity.h"

#include <fcntl.h>
#include <nettle/sha2.h>
#include <string.h>

#include "base/size.h"

/* Ranges, decoders and operands go into the key as their bytes, so nothing in them can be missed.
 * A layout's own members are listed by hand, here and in layout/wire.c. */
_Static_assert(sizeof(wfs_layout) == 14 * sizeof(uint64_t) + sizeof(wfs_table),
               "a new member that decides a layout's bytes must go into its identity");

/* Bytes between two reports of progress. */
#define HASH_STEP (4 * WFS_MIB)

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

/* A client's copy of a remote file, which it has named by the URL. */
static bool is_fetched(const wfs_source *source)
{
    return wfs_source_is_local(source) && wfs_source_path(source)[0] != '/';
}

/* A client sends in sealed memory what its cache has no room for. Which files those are differs
 * from client to client, so one of them decides for all. */
static bool is_known_by_content(const wfs_layout *layout)
{
    for (size_t i = 0; i < layout->source_count; i++) {
        const wfs_source *source = layout->sources[i];
        int seals = is_fetched(source) ? fcntl(wfs_source_descriptor(source), F_GET_SEALS) : -1;
        if (seals >= 0 && seals & F_SEAL_WRITE)
            return true;
    }
    return false;
}

static int add_content(wfs_text *key, wfs_source *source, const wfs_progress_hook *progress,
                       wfs_error *error)
{
    WFS_AUTOFREE uint8_t *buffer = malloc(HASH_STEP);
    if (!buffer)
        return wfs_fail_memory(error);
    struct sha256_ctx hash;
    sha256_init(&hash);
    for (uint64_t at = 0, size = wfs_source_size(source); at < size; at += HASH_STEP) {
        if (wfs_progress_stops(progress, 0, 0))
            return wfs_fail_stopped(error);
        size_t length = wfs_min(size - at, HASH_STEP);
        WFS_TRY(wfs_source_read(source, at, buffer, length, error));
        sha256_update(&hash, length, buffer);
    }
    sha256_digest(&hash, SHA256_DIGEST_SIZE, buffer);
    /* This takes the room of a stamp, and none starts so. */
    wfs_text_add(key, (uint64_t[]){WFS_NO_DEVICE, 0}, sizeof(wfs_stamp) - SHA256_DIGEST_SIZE);
    wfs_text_add(key, buffer, SHA256_DIGEST_SIZE);
    return 0;
}

int wfs_identity_of(wfs_identity *identity, const wfs_layout *layout,
                    const wfs_progress_hook *progress, wfs_error *error)
{
    wfs_text *key = &identity->key;
    wfs_text_add(key, &layout->length, sizeof(layout->length));
    add_array(key, layout->header, layout->header_length, 1);
    add_array(key, layout->ranges, layout->range_count, sizeof(wfs_range));
    add_array(key, layout->decoders, layout->decoder_count, sizeof(wfs_decoder));
    add_array(key, layout->operands, layout->operand_count, sizeof(wfs_operand));
    bool by_content = is_known_by_content(layout);
    for (size_t i = 0; i < layout->source_count; i++) {
        wfs_source *source = layout->sources[i];
        if (by_content && is_fetched(source)) {
            WFS_TRY(add_age(identity, (wfs_source_age){0}, error));
            WFS_TRY(add_content(key, source, progress, error));
            continue;
        }
        wfs_stamp stamp = *wfs_source_stamp(source);
        /* A watch would take it for a write when those who fetched the file close it. */
        wfs_source_age age = {stamp.changed, is_fetched(source) ? NULL : wfs_source_watch(source)};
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

/* Reads PyTorch's two containers: a zip of a pickle and storages, and the legacy format, which is
 * five pickles and then each storage behind its count of elements. */
#include "format/pytorch/torch.h"

#include <string.h>

#include "core/decode/inflate.h"
#include "format/io/stream.h"
#include "format/io/zip.h"

#define PICKLE_MEMBER "/data.pkl"
/* The first pickle of a legacy file is this number, as a LONG1 of ten bytes. */
#define LEGACY_MAGIC "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
/* Where it stands: after PROTO, and from protocol 4 on after FRAME too. */
#define AFTER_PROTO 2
#define AFTER_FRAME 11
/* Nothing says where a legacy file's pickles end, so ever more of its start is read. */
#define FIRST_GUESS (256 * WFS_KIB)
#define GUESS_GROWTH 8
#define COUNT_FIELD 8

static int fail_pickle(const wfs_builder *builder, const wfs_error *cause, wfs_error *error)
{
    return cause->code == ENOMEM ? wfs_fail_with(error, cause)
                                 : wfs_builder_fail(builder, error, "%s", cause->message);
}

static int fail_pickle_size(const wfs_builder *builder, wfs_error *error)
{
    return wfs_builder_fail(builder, error, "the pickle is over the limit of %s",
                            WFS_SIZE(WFS_MAX_PICKLE));
}

typedef struct zipped {
    wfs_zip zip;
    wfs_text path; /* starts with the root folder */
    size_t root_length;
} zipped;

static void zipped_clear(zipped *z)
{
    wfs_zip_clear(&z->zip);
    wfs_text_clear(&z->path);
}

static const wfs_extent *find_record(zipped *z, const char *prefix, wfs_slice name)
{
    if (name.length > UINT8_MAX)
        return NULL;
    z->path.length = z->root_length;
    wfs_text_puts(&z->path, prefix);
    wfs_text_add(&z->path, name.bytes, name.length);
    const wfs_zip_member *member =
        z->path.failed ? NULL : wfs_zip_find(&z->zip, z->path.data, z->path.length);
    return member ? &member->extent : NULL;
}

static const wfs_extent *find_zipped_storage(void *container, wfs_slice key)
{
    return find_record(container, "/data/", key);
}

static const wfs_extent *find_root(zipped *z)
{
    for (size_t i = 0; i < z->zip.count; i++) {
        const wfs_zip_member *member = &z->zip.members[i];
        const char *slash = strchr(member->name.bytes, '/');
        if (slash && strcmp(slash, PICKLE_MEMBER) == 0) {
            z->root_length = (size_t)(slash - member->name.bytes);
            /* With room for any record's name, so that no later lookup can run out of memory. */
            wfs_text_add(&z->path, member->name.bytes, z->root_length);
            wfs_text_extend(&z->path, 2 * UINT8_MAX);
            return &member->extent;
        }
    }
    return NULL;
}

static int read_byte_order(zipped *z, wfs_torch *torch, wfs_error *error)
{
    char order[8] = "";
    const wfs_extent *record = find_record(z, "/byteorder", (wfs_slice){"", 0});
    if (!record)
        return 0;
    WFS_TRY(wfs_extent_read_start(record, torch->builder->source, order,
                                  wfs_min(record->size, sizeof(order) - 1), error));
    torch->big_endian = strcmp(order, "big") == 0;
    if (!torch->big_endian && strcmp(order, "little") != 0)
        return wfs_builder_fail(torch->builder, error, "the byte order %s is unknown", order);
    return 0;
}

static int read_zip(wfs_builder *builder, wfs_error *error)
{
    WFS_AUTO(zipped) z = {0};
    WFS_TRY(wfs_zip_read(&z.zip, builder, error));
    const wfs_extent *extent = find_root(&z);
    if (!extent)
        return wfs_builder_fail(builder, error,
                                "a zip archive without a data.pkl, so not a PyTorch checkpoint");
    if (z.path.failed)
        return wfs_fail_memory(error);
    if (find_record(&z, "/constants.pkl", (wfs_slice){"", 0}))
        return wfs_builder_fail(builder, error,
                                "TorchScript archives are unsupported; save the state_dict");
    if (extent->size > WFS_MAX_PICKLE)
        return fail_pickle_size(builder, error);
    WFS_AUTOFREE char *text = malloc(extent->size + 1);
    if (!text)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_extent_read_start(extent, builder->source, text, extent->size, error));

    WFS_AUTO(wfs_pickle) pickle = {0};
    wfs_error cause;
    if (wfs_pickle_load(&pickle, (wfs_slice){text, extent->size}, 0, &cause) < 0)
        return fail_pickle(builder, &cause, error);
    wfs_torch torch = {builder, &pickle, .find_storage = find_zipped_storage, .container = &z};
    WFS_TRY(read_byte_order(&z, &torch, error));
    return wfs_torch_walk(&torch, error);
}

typedef struct legacy_storage {
    wfs_extent extent; /* at offset 0 until its place is known */
    uint64_t count;
    uint32_t unit;
} legacy_storage;

typedef struct legacy {
    wfs_builder *builder;
    char *text;
    wfs_pickle object;
    wfs_pickle keys; /* of the storages, in the order of their data */
    legacy_storage *storages;
    size_t storage_count;
    wfs_table by_key;
} legacy;

static void legacy_clear(legacy *l)
{
    free(l->text);
    wfs_pickle_clear(&l->object);
    wfs_pickle_clear(&l->keys);
    free(l->storages);
    wfs_table_clear(&l->by_key);
}

/* The magic, a version and facts about the writer, none of which changes how the rest is read; then
 * the object and the keys. END receives where they end, or how far they reach at least. */
static int load_five(legacy *l, wfs_slice text, size_t *end, wfs_error *error)
{
    wfs_pickle *const order[] = {&l->object, &l->object, &l->object, &l->object, &l->keys};
    *end = 0;
    wfs_pickle_clear(&l->keys);
    for (size_t i = 0; i < WFS_COUNT(order); i++) {
        int result = wfs_pickle_load(order[i], text, *end, error);
        *end = order[i]->end;
        WFS_TRY(result);
    }
    return 0;
}

static int load_legacy_pickles(legacy *l, wfs_error *error)
{
    uint64_t size = wfs_source_size(l->builder->source);
    for (uint64_t guess = FIRST_GUESS;; guess *= GUESS_GROWTH) {
        size_t length = wfs_min(wfs_min(guess, size), WFS_MAX_PICKLE);
        free(l->text);
        if (!(l->text = malloc(length)))
            return wfs_fail_memory(error);
        WFS_TRY(wfs_source_read(l->builder->source, 0, l->text, length, error));
        wfs_error cause;
        size_t end;
        int result = load_five(l, (wfs_slice){l->text, length}, &end, &cause);
        if (result != -ENODATA)
            return result < 0 ? fail_pickle(l->builder, &cause, error) : 0;
        if (end > size)
            return wfs_builder_truncated(l->builder, end, error);
        if (end > WFS_MAX_PICKLE)
            return fail_pickle_size(l->builder, error);
    }
}

/* Only the persistent ids say how large each storage's elements are. */
static int collect_storages(legacy *l, wfs_error *error)
{
    for (size_t i = 0; i < l->object.node_count; i++) {
        wfs_torch_storage id;
        if (l->object.nodes[i].kind != WFS_PY_PERSISTENT ||
            !wfs_torch_storage_of(&l->object, (wfs_value)(i << 1), &id) ||
            id.key.length > UINT8_MAX ||
            wfs_table_get(&l->by_key, id.key.bytes, id.key.length) != WFS_ABSENT)
            continue;
        if (!id.unit)
            return wfs_builder_fail(l->builder, error, "%s of class %.*s are unsupported",
                                    id.quantised ? "quantised tensors" : "storages",
                                    WFS_SLICE_ARGS(id.class_name));
        if (l->storage_count == WFS_MAX_TENSORS)
            return wfs_builder_fail(l->builder, error, "more storages than the limit of %d",
                                    WFS_MAX_TENSORS);
        legacy_storage storage = {.count = id.whole_count, .unit = id.unit};
        if (!wfs_table_set(&l->by_key, id.key.bytes, id.key.length, (uint32_t)l->storage_count) ||
            !WFS_APPEND(l->storages, l->storage_count, storage))
            return wfs_fail_memory(error);
    }
    return 0;
}

static legacy_storage *find_legacy(const legacy *l, wfs_slice key)
{
    uint32_t index =
        key.length > UINT8_MAX ? WFS_ABSENT : wfs_table_get(&l->by_key, key.bytes, key.length);
    return index == WFS_ABSENT ? NULL : &l->storages[index];
}

static const wfs_extent *find_legacy_storage(void *container, wfs_slice key)
{
    const legacy_storage *storage = find_legacy(container, key);
    return storage && storage->extent.file_offset ? &storage->extent : NULL;
}

static int place_storages(legacy *l, wfs_error *error)
{
    uint64_t at = l->keys.end;
    for (wfs_py_items i = wfs_py_iterate(&l->keys, l->keys.root); wfs_py_next(&i);) {
        wfs_slice key = wfs_py_string(&l->keys, i.value);
        legacy_storage *storage = find_legacy(l, key);
        if (!storage || storage->extent.file_offset)
            return wfs_builder_fail(l->builder, error,
                                    "storage %.*s is listed twice, or belongs to no tensor",
                                    WFS_SLICE_ARGS(key));
        storage->extent.file_offset = at + COUNT_FIELD;
        if (__builtin_mul_overflow(storage->count, storage->unit, &storage->extent.size) ||
            !wfs_within(at + COUNT_FIELD, storage->extent.size, INT64_MAX))
            return wfs_builder_fail(l->builder, error, "the size of storage %.*s overflows",
                                    WFS_SLICE_ARGS(key));
        at += COUNT_FIELD + storage->extent.size;
    }
    uint64_t size = wfs_source_size(l->builder->source);
    if (at < size)
        WFS_TRY(wfs_builder_omit(l->builder, error,
                                 "%ju trailing bytes belong to no tensor; they are left out, and "
                                 "may be a second checkpoint",
                                 (uintmax_t)(size - at)));
    return at > size ? wfs_builder_truncated(l->builder, at, error) : 0;
}

static int check_counts(const legacy *l, wfs_error *error)
{
    for (const legacy_storage *s = l->storages; s && s < l->storages + l->storage_count; s++) {
        char field[COUNT_FIELD];
        if (!s->extent.file_offset)
            continue;
        WFS_TRY(wfs_source_read(l->builder->source, s->extent.file_offset - COUNT_FIELD, field,
                                sizeof(field), error));
        uint64_t count = wfs_number_at(field, sizeof(field), false);
        if (count != s->count)
            return wfs_builder_fail(
                l->builder, error, "the storage at byte %ju has %ju elements, but should have %ju",
                (uintmax_t)s->extent.file_offset, (uintmax_t)count, (uintmax_t)s->count);
    }
    return 0;
}

static int read_legacy(wfs_builder *builder, wfs_error *error)
{
    WFS_AUTO(legacy) l = {builder};
    WFS_TRY(load_legacy_pickles(&l, error));
    WFS_TRY(collect_storages(&l, error));
    WFS_TRY(place_storages(&l, error));
    WFS_TRY(check_counts(&l, error));
    wfs_torch torch = {builder, &l.object, .find_storage = find_legacy_storage, .container = &l};
    return wfs_torch_walk(&torch, error);
}

static bool has_magic_at(const wfs_head *head, size_t at)
{
    return head->length >= at + strlen(LEGACY_MAGIC) && head->bytes[0] == 0x80 &&
           memcmp(head->bytes + at, LEGACY_MAGIC, strlen(LEGACY_MAGIC)) == 0;
}

static bool is_legacy(const wfs_head *head)
{
    return has_magic_at(head, AFTER_PROTO) || has_magic_at(head, AFTER_FRAME);
}

/* torch writes the pickle first. Zipping the folder again may put any of its members there. */
static bool recognises(const wfs_head *head)
{
    static const char *const signs[] = {
        "/data",   "/version",         "/byteorder",         "/code/",
        "/.data/", "/.format_version", "/.storage_alignment"};
    wfs_slice name;
    if (!wfs_zip_first_name(head, &name))
        return is_legacy(head);
    if (memmem(name.bytes, name.length, ".npy", strlen(".npy")))
        return false;
    for (size_t i = 0; i < WFS_COUNT(signs); i++)
        if (memmem(head->bytes, head->length, signs[i], strlen(signs[i])))
            return true;
    return false;
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    wfs_head head;
    size_t first = builder->manifest->tensor_count;
    WFS_TRY(wfs_head_read(builder->source, &head, error));
    WFS_TRY(is_legacy(&head) ? read_legacy(builder, error) : read_zip(builder, error));
    wfs_builder_sort(builder, first);
    return 0;
}

const wfs_reader wfs_torch_reader = {"pytorch", recognises, read_file};

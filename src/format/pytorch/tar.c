/* torch's first format, in which torchvision's early weights still circulate: a tar of a table of
 * storages with their data, a table of tensors, and a pickle that refers to both by number. */
#include <stdio.h>

#include "format/pytorch/containers.h"

/* A header of tar's, which starts with the member's name. */
#define BLOCK 512

enum {
    STORAGES,
    TENSORS,
    PICKLE,
    MEMBERS
};
static const char *const member_names[] = {"storages", "tensors", "pickle"};

typedef struct entry {
    uint64_t start; /* of the storage's bytes */
    uint64_t size;
    wfs_torch_type type;
    size_t rank;
    const uint64_t *numbers; /* of a tensor: its shape, its strides, its offset. Else NULL. */
} entry;

typedef struct tar {
    wfs_builder *builder;
    wfs_region members[MEMBERS];
    wfs_pickle pickle; /* the latest */
    entry *entries;
    size_t entry_count;
    wfs_table by_key;
    wfs_pool pool;
} tar;

static void tar_clear(tar *t)
{
    wfs_pickle_clear(&t->pickle);
    free(t->entries);
    wfs_table_clear(&t->by_key);
    wfs_pool_clear(&t->pool);
}

bool wfs_torch_is_tar(const wfs_head *head)
{
    /* It starts with this small one, or with PAX's header and its block before that. */
    static const char first[] = "sys_info";
    for (size_t at = 0; at <= 2 * BLOCK && at + BLOCK <= head->length; at += 2 * BLOCK)
        if (memcmp(head->bytes + at, first, sizeof(first)) == 0)
            return wfs_is_tar(head);
    return false;
}

static int find_members(tar *t, const wfs_archive *archive, wfs_error *error)
{
    wfs_region file = wfs_region_of_file(t->builder->source);
    for (size_t i = 0; i < MEMBERS; i++) {
        const wfs_member *member = wfs_archive_find(archive, "", wfs_slice_of(member_names[i]));
        if (!member || !member->extent.size)
            return wfs_builder_fail(t->builder, error, "truncated: the tar has no member %s",
                                    member_names[i]);
        t->members[i] = (wfs_region){file.extent, member->extent.file_offset, member->extent.size};
    }
    return 0;
}

static int fail_table(const tar *t, size_t member, wfs_error *error)
{
    return wfs_builder_fail(t->builder, error, "the table of %s is damaged", member_names[member]);
}

/* The tables have numbers for keys, and the pickle has their digits. */
static const entry *find(const tar *t, wfs_value key)
{
    char digits[24];
    int64_t number = 0;
    bool is_number = wfs_py_integer(&t->pickle, key, &number);
    int length = snprintf(digits, sizeof(digits), "%jd", (intmax_t)number);
    uint32_t found = wfs_table_get(&t->by_key, digits, (size_t)length);
    return is_number && found != WFS_ABSENT ? &t->entries[found] : NULL;
}

static int add(tar *t, wfs_value key, entry e, wfs_error *error)
{
    char digits[24];
    int64_t number = 0;
    wfs_py_integer(&t->pickle, key, &number);
    snprintf(digits, sizeof(digits), "%jd", (intmax_t)number);
    if (t->entry_count == 2 * WFS_MAX_TENSORS)
        return wfs_builder_fail(t->builder, error, "more tensors than the limit of %d",
                                WFS_MAX_TENSORS);
    const char *kept = wfs_pool_string(&t->pool, digits);
    if (!kept || !wfs_table_set(&t->by_key, kept, strlen(kept), (uint32_t)t->entry_count) ||
        !WFS_APPEND(t->entries, t->entry_count, e))
        return wfs_fail_memory(error);
    return 0;
}

/* FIELDS are its key, its device and its class. Its count of elements and its bytes follow. */
static int read_storage(tar *t, wfs_pickle_input *input, const wfs_value *fields, wfs_error *error)
{
    entry e = {.type = wfs_torch_storage_type(wfs_torch_name(&t->pickle, fields[2]))};
    uint64_t count;
    WFS_TRY(wfs_pickle_pass(input, sizeof(count), &count, error));
    if (!e.type.unit || __builtin_mul_overflow(count, e.type.unit, &e.size))
        return fail_table(t, STORAGES, error);
    e.start = input->at;
    WFS_TRY(wfs_pickle_pass(input, e.size, NULL, error));
    return add(t, fields[0], e, error);
}

/* FIELDS are its key, its storage's and its class. Its rank and its numbers follow. */
static int read_tensor(tar *t, wfs_pickle_input *input, const wfs_value *fields, wfs_error *error)
{
    const entry *storage = find(t, fields[1]);
    uint32_t rank[2];
    WFS_TRY(wfs_pickle_pass(input, sizeof(rank), rank, error));
    if (!storage || rank[0] > WFS_MAX_RANK)
        return fail_table(t, TENSORS, error);
    entry e = *storage;
    size_t size = (2 * (size_t)rank[0] + 1) * sizeof(uint64_t);
    uint64_t *numbers = wfs_pool_new(&t->pool, size);
    if (!numbers)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_pickle_pass(input, size, numbers, error));
    e.rank = rank[0];
    e.numbers = numbers;
    return add(t, fields[0], e, error);
}

/* Storages that are parts of others: a key, that of the whole, an offset and a count. */
static int read_parts(tar *t, wfs_pickle_input *input, wfs_error *error)
{
    WFS_TRY(wfs_pickle_load(&t->pickle, input, error));
    for (wfs_py_items i = wfs_py_iterate(&t->pickle, t->pickle.root); wfs_py_next(&i);) {
        wfs_value fields[4];
        uint64_t offset;
        uint64_t count;
        wfs_py_unpack(&t->pickle, i.value, fields, WFS_COUNT(fields));
        const entry *whole = find(t, fields[1]);
        if (!whole || !wfs_py_count(&t->pickle, fields[2], &offset) ||
            !wfs_py_count(&t->pickle, fields[3], &count) ||
            !wfs_within(offset, count, whole->size / whole->type.unit))
            return fail_table(t, STORAGES, error);
        uint64_t unit = whole->type.unit;
        WFS_TRY(add(t, fields[0], (entry){whole->start + offset * unit, count * unit, whole->type},
                    error));
    }
    return 0;
}

static int read_table(tar *t, size_t member, wfs_error *error)
{
    WFS_AUTO(wfs_pickle_input) input = wfs_pickle_input_of(t->builder, &t->members[member]);
    uint64_t count;
    WFS_TRY(wfs_pickle_load(&t->pickle, &input, error));
    if (!wfs_py_count(&t->pickle, t->pickle.root, &count))
        return fail_table(t, member, error);
    while (count--) {
        wfs_value fields[3];
        WFS_TRY(wfs_pickle_load(&t->pickle, &input, error));
        wfs_py_unpack(&t->pickle, t->pickle.root, fields, WFS_COUNT(fields));
        if (member == STORAGES)
            WFS_TRY(read_storage(t, &input, fields, error));
        else
            WFS_TRY(read_tensor(t, &input, fields, error));
    }
    return member == STORAGES ? read_parts(t, &input, error) : 0;
}

static int find_view(void *container, wfs_slice key, wfs_torch_view *view, wfs_error *error)
{
    const tar *t = container;
    uint32_t found = wfs_table_get(&t->by_key, key.bytes, wfs_min(key.length, UINT8_MAX));
    if (found == WFS_ABSENT)
        return wfs_builder_fail(t->builder, error, "the tensor or storage %.*s is missing",
                                WFS_SLICE_ARGS(key));
    const entry *e = &t->entries[found];
    *view = (wfs_torch_view){{t->members[STORAGES].extent, e->start, e->size},
                             key,
                             e->type,
                             .shape = {e->size / e->type.unit},
                             .strides = {1},
                             .rank = 1};
    if (!e->numbers)
        return 0;
    /* There were no scalars yet: no dimensions meant no elements. */
    view->shape[0] = 0;
    view->rank = wfs_max(e->rank, 1);
    memcpy(view->shape, e->numbers, e->rank * sizeof(uint64_t));
    memcpy(view->strides, e->numbers + e->rank, e->rank * sizeof(uint64_t));
    view->offset = e->numbers[2 * e->rank];
    return 0;
}

int wfs_torch_read_tar(wfs_builder *builder, const wfs_archive *archive, wfs_error *error)
{
    WFS_AUTO(tar) t = {builder};
    WFS_TRY(find_members(&t, archive, error));
    WFS_TRY(read_table(&t, STORAGES, error));
    WFS_TRY(read_table(&t, TENSORS, error));
    wfs_torch torch = {builder, .cost = &(wfs_walk_cost){{0}}, .find_view = find_view,
                       .container = &t};
    return wfs_torch_read_pickle(&torch, &t.members[PICKLE], NULL, error);
}

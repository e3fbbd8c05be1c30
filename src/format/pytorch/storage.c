#include "format/pytorch/storage.h"

#include "decode/encoding.h"

/* As a LONG1 of ten bytes. */
#define LEGACY_MAGIC "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
/* Where it stands: after PROTO, and from protocol 4 on after FRAME too. */
#define AFTER_PROTO 2
#define AFTER_FRAME 11
/* The five pickles before the data of a storage that was saved alone take about 300 bytes. */
#define MAX_PREAMBLE 1024

static bool has_magic_at(wfs_slice start, size_t at)
{
    return start.length >= at + strlen(LEGACY_MAGIC) && start.bytes[0] == '\x80' &&
           memcmp(start.bytes + at, LEGACY_MAGIC, strlen(LEGACY_MAGIC)) == 0;
}

bool wfs_torch_is_legacy(wfs_slice start)
{
    return has_magic_at(start, AFTER_PROTO) || has_magic_at(start, AFTER_FRAME);
}

wfs_slice wfs_torch_name(const wfs_pickle *pickle, wfs_value value)
{
    wfs_slice module = wfs_py_module(pickle, value);
    bool ours = wfs_slice_is(module, "torch") || wfs_slice_starts(module, "torch.");
    return wfs_py_name(pickle, ours ? value : 0);
}

bool wfs_storage_id_of(const wfs_pickle *pickle, wfs_value value, wfs_storage_id *id)
{
    enum {
        TAG,
        CLASS,
        KEY,
        DEVICE,
        COUNT,
        VIEW,
        FIELDS
    };
    wfs_value fields[FIELDS];
    wfs_value part[3]; /* key, offset, count */
    wfs_py_unpack(pickle, wfs_py_part(pickle, value, WFS_PY_PERSISTENT, 0), fields, FIELDS);
    if (!wfs_slice_is(wfs_py_string(pickle, fields[TAG]), "storage"))
        return false;
    *id = (wfs_storage_id){.key = wfs_py_string(pickle, fields[KEY]),
                           .type = wfs_torch_storage_type(wfs_torch_name(pickle, fields[CLASS]))};
    if (!wfs_py_count(pickle, fields[COUNT], &id->whole_count))
        return false;
    id->count = id->whole_count;
    if (wfs_py_unpack(pickle, fields[VIEW], part, WFS_COUNT(part)))
        return wfs_py_count(pickle, part[1], &id->view_offset) &&
               wfs_py_count(pickle, part[2], &id->count);
    return true;
}

static bool is_embedded(const wfs_pickle *pickle, wfs_value value)
{
    return wfs_py_kind(pickle, value) == WFS_PY_OBJECT &&
           wfs_slice_is(wfs_torch_name(pickle, value), "_load_from_bytes");
}

bool wfs_torch_is_storage(const wfs_pickle *pickle, wfs_value value)
{
    wfs_storage_id id;
    return is_embedded(pickle, value) || wfs_storage_id_of(pickle, value, &id);
}

/* Its encoding is WFS_ENCODING_NONE or WFS_ENCODING_UTF8. */
static bool find_coding(const wfs_pickle *pickle, wfs_value value, wfs_coding *coding)
{
    *coding = (wfs_coding){0};
    wfs_value given[2];
    if (wfs_slice_is(wfs_py_name(pickle, value), "bytearray"))
        wfs_py_arguments(pickle, value, &value, 1);
    if (wfs_slice_is(wfs_py_name(pickle, value), "encode")) {
        wfs_py_arguments(pickle, value, given, WFS_COUNT(given));
        *coding = (wfs_coding){WFS_ENCODING_UTF8, .width = 1};
        value = wfs_slice_is(wfs_py_string(pickle, given[1]), "latin1") ? given[0] : 0;
    }
    return wfs_py_place(pickle, value, &coding->offset, &coding->length);
}

bool wfs_torch_find_bytes(const wfs_torch *torch, wfs_value value, uint64_t size,
                          wfs_region *region)
{
    wfs_coding coding;
    if (!find_coding(torch->pickle, value, &coding))
        return false;
    *region = coding.encoding ? wfs_region_of(wfs_extent_coded(torch->home, coding, size))
                              : (wfs_region){torch->home, coding.offset, size};
    return coding.encoding ? size <= coding.length && coding.length - size <= size
                           : size == coding.length;
}

static int read_preamble(const wfs_torch *torch, wfs_value bytes, uint8_t preamble[MAX_PREAMBLE],
                         size_t *length, wfs_error *error)
{
    uint8_t encoded[MAX_PREAMBLE];
    wfs_coding coding;
    *length = find_coding(torch->pickle, bytes, &coding) ? wfs_min(coding.length, MAX_PREAMBLE) : 0;
    WFS_TRY(wfs_extent_read(&torch->home, torch->builder->source, coding.offset,
                            coding.encoding ? encoded : preamble, *length, error));
    if (coding.encoding)
        *length = wfs_decode_elements(&coding, encoded, *length, preamble, MAX_PREAMBLE).produced;
    return 0;
}

/* Outside torch.save, a storage pickles as the bytes of a whole legacy file that holds only it. */
static int view_embedded(const wfs_torch *torch, wfs_value value, wfs_slice name,
                         wfs_torch_view *view, wfs_error *error)
{
    wfs_value bytes;
    uint8_t preamble[MAX_PREAMBLE];
    wfs_slice start = {(const char *)preamble};
    wfs_py_arguments(torch->pickle, value, &bytes, 1);
    WFS_TRY(read_preamble(torch, bytes, preamble, &start.length, error));
    WFS_AUTO(wfs_pickle_input) input = wfs_pickle_input_in_memory(torch->builder, start);
    WFS_AUTO(wfs_pickle) pickle = {0};
    wfs_storage_id id = {0};
    bool is_sound = wfs_torch_is_legacy(start);
    int result = 0;
    for (int i = 0; is_sound && i < 5; i++)
        is_sound = (result = wfs_pickle_load(&pickle, &input, error)) == 0 &&
                   (i != 3 || (wfs_storage_id_of(&pickle, pickle.root, &id) && id.type.unit));
    if (result == -ENOMEM)
        return -ENOMEM;
    uint64_t count = 0;
    uint64_t size;
    if (!is_sound || wfs_pickle_pass(&input, sizeof(count), &count, NULL) < 0 ||
        count != id.count || __builtin_mul_overflow(count, id.type.unit, &size) ||
        size > INT64_MAX || !wfs_torch_find_bytes(torch, bytes, input.at + size, &view->storage))
        return wfs_builder_fail_tensor(torch->builder, name, error, "its storage is damaged");
    view->storage.start += input.at;
    view->storage.size = size;
    view->type = id.type;
    view->shape[0] = count;
    return 0;
}

int wfs_torch_view_storage(const wfs_torch *torch, wfs_value value, wfs_slice name,
                           wfs_torch_view *view, wfs_error *error)
{
    view->key = wfs_slice_of("in the pickle");
    view->offset = 0;
    view->rank = view->strides[0] = 1;
    view->big_endian = view->conjugate = view->negate = false;
    wfs_py_node(torch->pickle, value)->is_served = true;
    wfs_storage_id id;
    if (!wfs_storage_id_of(torch->pickle, value, &id))
        return view_embedded(torch, value, name, view, error);
    const wfs_extent *extent =
        torch->find_storage ? torch->find_storage(torch->container, id.key) : NULL;
    if (!extent)
        return wfs_builder_fail_tensor(torch->builder, name, error, "its storage %.*s is missing",
                                       WFS_SLICE_ARGS(id.key));
    view->storage = wfs_region_of(*extent);
    view->key = id.key;
    view->type = id.type;
    view->offset = id.view_offset;
    view->shape[0] = id.count;
    view->big_endian = torch->big_endian;
    return 0;
}

/* The .pt2 archives of torch.export. A program's weights and constants are each a JSON table of
 * views of raw records or, before PyTorch 2.9, a file of torch.save's inside the archive. */
#include "format/io/json_scan.h"
#include "format/pytorch/containers.h"

/* About 350 bytes for each of WFS_MAX_TENSORS. */
#define MAX_TABLE (768 * WFS_MIB)
/* Of one tensor's entry, which jansson reads. */
#define MAX_ENTRY (64 * WFS_KIB)

/* By the numbers of torch's ScalarType, as it is serialised. */
static const char *const dtypes[] = {
    [1] = "uint8",
    [2] = "int8",
    [3] = "int16",
    [4] = "int32",
    [5] = "int64",
    [6] = "float16",
    [7] = "float32",
    [8] = "float64",
    [9] = "complex32",
    [10] = "complex64",
    [11] = "complex128",
    [12] = "bool",
    [13] = "bfloat16",
    [28] = "uint16",
    [29] = "float8_e4m3fn",
    [30] = "float8_e5m2",
    [31] = "float8_e4m3fnuz",
    [32] = "float8_e5m2fnuz",
    [33] = "float8_e8m0fnu",
    [34] = "uint32",
    [35] = "uint64",
};

static const struct {
    const char *folder;
    const char *table; /* after the program's name */
} kinds[] = {
    {"data/weights/", "_weights_config.json"},
    {"data/constants/", "_constants_config.json"},
};

typedef struct program {
    wfs_torch torch;
    const wfs_archive *zip;
    const char *folder;
    wfs_text name; /* starts with the program's own and a dot, if the archive has several */
    size_t prefix_length;
    bool *is_read; /* for each member */
} program;

static void program_clear(program *p)
{
    wfs_text_clear(&p->name);
    free(p->is_read);
}

bool wfs_torch_is_export(wfs_slice record)
{
    return wfs_slice_is(record, "archive_format") ||
           wfs_slice_is(record, "serialized_exported_program.json");
}

static const wfs_member *take(program *p, const char *prefix, wfs_slice name)
{
    const wfs_member *member = wfs_archive_find(p->zip, prefix, name);
    if (member)
        p->is_read[member - p->zip->members] = true;
    return member;
}

static int read_saved(const program *p, const wfs_member *member, size_t name_length,
                      wfs_error *error)
{
    wfs_torch torch = p->torch;
    torch.prefix = (wfs_slice){name_length ? p->name.data : NULL, name_length};
    if (!member || !member->extent.size)
        return 0;
    if (!wfs_extent_is_plain(&member->extent))
        return wfs_builder_fail(torch.builder, error,
                                "zip member %.*s: an archive inside another cannot be read if it "
                                "is deflated; store it without compression",
                                WFS_SLICE_ARGS(member->name));
    return wfs_torch_read_saved(&torch, member->extent, error);
}

static bool read_count(const json_t *symbol, uint64_t *count)
{
    const json_t *number = json_object_get(symbol, "as_int");
    *count = (uint64_t)json_integer_value(number);
    return json_is_integer(number) && json_integer_value(number) >= 0;
}

static bool read_view(const json_t *meta, wfs_torch_view *view)
{
    const json_t *sizes = json_object_get(meta, "sizes");
    const json_t *strides = json_object_get(meta, "strides");
    uint64_t dtype = (uint64_t)json_integer_value(json_object_get(meta, "dtype"));
    bool is_known = dtype < WFS_COUNT(dtypes) && dtypes[dtype];
    view->type = wfs_torch_dtype(wfs_slice_of(is_known ? dtypes[dtype] : "unknown"));
    view->rank = json_array_size(sizes);
    if (!json_is_array(sizes) || view->rank > WFS_MAX_RANK ||
        json_array_size(strides) != view->rank)
        return false;
    for (size_t i = 0; i < view->rank; i++)
        if (!read_count(json_array_get(sizes, i), &view->shape[i]) ||
            !read_count(json_array_get(strides, i), &view->strides[i]))
            return false;
    return read_count(json_object_get(meta, "storage_offset"), &view->offset);
}

static int read_entry(program *p, wfs_slice text, wfs_error *error)
{
    wfs_builder *builder = p->torch.builder;
    wfs_tensor_spec spec = {.name = {p->name.data, p->name.length}, .naming = WFS_NAME_JOINED};
    WFS_AUTOPTR(json_t) entry = NULL;
    text.length = wfs_min(text.length, MAX_ENTRY);
    WFS_TRY(wfs_json_load(text, 0, &entry, NULL, error));
    const char *record = json_string_value(json_object_get(entry, "path_name"));
    const wfs_member *member = record ? take(p, p->folder, wfs_slice_of(record)) : NULL;
    if (!member)
        return wfs_builder_fail_tensor(builder, spec.name, error, "its storage %s is missing",
                                       record ? record : "has no name, and");
    if (strstr(record, "_obj_"))
        return wfs_builder_leave_out(builder, spec.name, error, "it is an object, and no tensor");
    if (json_is_true(json_object_get(entry, "use_pickle")))
        return read_saved(p, member, p->name.length, error);
    wfs_torch_view view = {wfs_region_of(member->extent), member->name,
                           .big_endian = p->torch.big_endian};
    uint64_t elements;
    if (!read_view(json_object_get(entry, "tensor_meta"), &view))
        return wfs_builder_fail_tensor(builder, spec.name, error,
                                       "its offset, shape or strides are damaged");
    if (!member->extent.size && wfs_shape_elements(view.shape, view.rank, &elements) && elements) {
        builder->manifest->has_lost_tensors = true;
        return wfs_builder_leave_out(builder, spec.name, error, "it was exported without data");
    }
    return wfs_torch_add_view(builder, &view, spec, error);
}

static int read_entries(program *p, wfs_scanner *scanner, wfs_error *error)
{
    WFS_AUTO(wfs_text) scratch = {0};
    wfs_slice key;
    wfs_slice entry;
    wfs_scan_open(scanner, '{');
    while (wfs_scan_member(scanner, &key, &scratch) && wfs_scan_skip(scanner, &entry)) {
        p->name.length = p->prefix_length;
        wfs_text_add(&p->name, key.bytes, key.length);
        if (p->name.failed)
            return wfs_fail_memory(error);
        WFS_TRY(read_entry(p, entry, error));
    }
    return 0;
}

static int read_table(program *p, const wfs_member *member, wfs_error *error)
{
    wfs_builder *builder = p->torch.builder;
    uint64_t size = member->extent.size;
    if (size > MAX_TABLE)
        return wfs_builder_fail(builder, error, "zip member %.*s: it is over the limit of %s",
                                WFS_SLICE_ARGS(member->name), WFS_SIZE(MAX_TABLE));
    WFS_AUTOFREE char *text = malloc(size + 1);
    if (!text)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_extent_read_start(&member->extent, builder->source, text, size, error));
    WFS_AUTO(wfs_text) scratch = {0};
    wfs_scanner scanner = wfs_scan(text, size);
    wfs_slice key;
    wfs_scan_open(&scanner, '{');
    while (wfs_scan_member(&scanner, &key, &scratch)) {
        if (wfs_slice_is(key, "config"))
            WFS_TRY(read_entries(p, &scanner, error));
        else
            wfs_scan_skip(&scanner, NULL);
    }
    if (scanner.lacks_memory)
        return wfs_fail_memory(error);
    if (scanner.problem)
        return wfs_builder_fail(builder, error, "zip member %.*s: it is damaged: %s",
                                WFS_SLICE_ARGS(member->name), scanner.problem);
    return 0;
}

static int read_program(program *p, wfs_slice name, bool is_alone, wfs_error *error)
{
    wfs_text_reset(&p->name);
    wfs_text_printf(&p->name, "%.*s.", WFS_SLICE_ARGS(name));
    p->prefix_length = is_alone ? 0 : p->name.length;
    for (size_t i = 0; i < WFS_COUNT(kinds); i++) {
        WFS_AUTOFREE char *stem = wfs_format("%s%.*s", kinds[i].folder, WFS_SLICE_ARGS(name));
        if (!stem || p->name.failed)
            return wfs_fail_memory(error);
        p->folder = kinds[i].folder;
        const wfs_member *table = take(p, stem, wfs_slice_of(kinds[i].table));
        if (table)
            WFS_TRY(read_table(p, table, error));
        else
            WFS_TRY(read_saved(p, take(p, stem, wfs_slice_of(".pt")),
                               wfs_sub_sat(p->prefix_length, 1), error));
    }
    return 0;
}

static wfs_slice record_of(const wfs_archive *zip, size_t number)
{
    wfs_slice name = zip->members[number].name;
    size_t skipped = wfs_min(zip->root.length, name.length);
    return (wfs_slice){name.bytes + skipped, name.length - skipped};
}

/* Empty unless the record is models/NAME.json. */
static wfs_slice program_name(wfs_slice record)
{
    if (!wfs_slice_starts(record, "models/") || !wfs_slice_ends(record, ".json"))
        return (wfs_slice){0};
    return (wfs_slice){record.bytes + strlen("models/"), record.length - strlen("models/.json")};
}

static int report_unread(const program *p, wfs_error *error)
{
    for (size_t i = 0; i < p->zip->count; i++) {
        wfs_slice record = record_of(p->zip, i);
        if (wfs_slice_starts(record, "data/aotinductor/") && wfs_slice_ends(record, ".so"))
            WFS_TRY(wfs_builder_leave_out(p->torch.builder, record, error,
                                          "weights in compiled code cannot be told from it"));
        for (size_t kind = 0; !p->is_read[i] && kind < WFS_COUNT(kinds); kind++)
            if (wfs_slice_starts(record, kinds[kind].folder))
                WFS_TRY(wfs_builder_leave_out(p->torch.builder, record, error,
                                              "no program gives it a name"));
    }
    return 0;
}

int wfs_torch_read_export(const wfs_torch *like, const wfs_archive *zip, wfs_error *error)
{
    static const char *const early[] = {"serialized_state_dict.pt", "serialized_constants.pt",
                                        "serialized_state_dict.json", "serialized_constants.json"};
    WFS_AUTO(program) p = {*like, zip, .is_read = calloc(zip->count, sizeof(bool))};
    if (!p.is_read)
        return wfs_fail_memory(error);
    for (size_t i = 0; i < WFS_COUNT(early); i++)
        WFS_TRY(read_saved(&p, take(&p, "", wfs_slice_of(early[i])), 0, error));
    size_t count = 0;
    for (size_t i = 0; i < zip->count; i++)
        count += program_name(record_of(zip, i)).length > 0;
    for (size_t i = 0; i < zip->count; i++)
        if (program_name(record_of(zip, i)).length)
            WFS_TRY(read_program(&p, program_name(record_of(zip, i)), count == 1, error));
    return report_unread(&p, error);
}

/* The zip that torch.save writes, of a pickle and its storages. TorchScript adds code, which is
 * never read, and a second pickle with the code's constants. */
#include "base/path.h"
#include "format/files/unread.h"
#include "format/pytorch/containers.h"

/* Of a record's name after the folder: with room for that, no lookup runs out of memory. */
#define MAX_RECORD_NAME (4 * UINT8_MAX)
/* What TorchScript's code calls its constants. */
#define CONSTANTS "CONSTANTS"

static const wfs_slice no_name = {"", 0};

void wfs_torch_zip_clear(wfs_torch_zip *zip)
{
    wfs_zip_clear(&zip->zip);
    wfs_text_clear(&zip->path);
}

const wfs_zip_member *wfs_torch_zip_find(wfs_torch_zip *zip, const char *prefix, wfs_slice name)
{
    if (strlen(prefix) + name.length > MAX_RECORD_NAME)
        return NULL;
    zip->path.length = zip->root_length;
    wfs_text_puts(&zip->path, prefix);
    wfs_text_add(&zip->path, name.bytes, name.length);
    return wfs_zip_find(&zip->zip, zip->path.data, zip->path.length);
}

static const wfs_extent *find_storage(void *container, wfs_slice key)
{
    wfs_torch_zip *zip = container;
    const wfs_zip_member *member = wfs_torch_zip_find(zip, zip->storages, key);
    return member ? &member->extent : NULL;
}

static bool is_pickle(wfs_slice record)
{
    return wfs_slice_is(record, "data.pkl");
}

/* Finds the folder by a record that IS_SIGN accepts. Early exported programs have none. */
static bool find_root(wfs_torch_zip *zip, bool (*is_sign)(wfs_slice))
{
    for (size_t i = 0; i < zip->zip.count; i++) {
        wfs_slice name = zip->zip.members[i].name;
        const char *slash = strchr(name.bytes, '/');
        size_t length = slash ? (size_t)(slash + 1 - name.bytes) : 0;
        if (is_sign((wfs_slice){name.bytes + length, name.length - length})) {
            zip->root_length = length;
            wfs_text_add(&zip->path, name.bytes, length);
            wfs_text_extend(&zip->path, MAX_RECORD_NAME);
            return true;
        }
    }
    return false;
}

static int read_byte_order(wfs_torch_zip *zip, wfs_torch *torch, wfs_error *error)
{
    char order[8] = "";
    if (zip->path.failed)
        return wfs_fail_memory(error);
    const wfs_zip_member *record = wfs_torch_zip_find(zip, "byteorder", no_name);
    if (!record)
        return 0;
    WFS_TRY(wfs_extent_read_start(&record->extent, torch->builder->source, order,
                                  wfs_min(record->extent.size, sizeof(order) - 1), error));
    torch->big_endian = strcmp(order, "big") == 0;
    if (!torch->big_endian && strcmp(order, "little") != 0)
        return wfs_builder_fail(torch->builder, error, "the byte order %s is unknown", order);
    return 0;
}

static int read_record(wfs_torch *torch, const char *name, const char *storages, wfs_error *error)
{
    wfs_torch_zip *zip = torch->container;
    const wfs_zip_member *record = wfs_torch_zip_find(zip, name, no_name);
    if (!record)
        return 0;
    wfs_region region = wfs_region_of(record->extent);
    zip->storages = storages;
    return wfs_torch_read_pickle(torch, &region, NULL, error);
}

static int read_pickles(wfs_torch torch, wfs_torch_zip *zip, wfs_error *error)
{
    torch.find_storage = find_storage;
    torch.container = zip;
    WFS_TRY(read_byte_order(zip, &torch, error));
    WFS_TRY(read_record(&torch, "data.pkl", "data/", error));
    torch.prefix = wfs_slice_of(CONSTANTS);
    return read_record(&torch, "constants.pkl", "constants/", error);
}

static int fail_without_pickle(const wfs_builder *builder, wfs_error *error)
{
    return wfs_builder_fail(
        builder, error,
        "a zip archive without a data.pkl, so not a PyTorch checkpoint; " WFS_UNZIP);
}

int wfs_torch_read_saved(const wfs_torch *like, wfs_extent where, wfs_error *error)
{
    WFS_AUTO(wfs_torch_zip) zip = {0};
    WFS_TRY(wfs_zip_read(&zip.zip, like->builder, where, error));
    wfs_torch torch = {like->builder, .cost = like->cost, .prefix = like->prefix};
    if (!find_root(&zip, is_pickle))
        return fail_without_pickle(like->builder, error);
    return read_pickles(torch, &zip, error);
}

static bool is_early_script(wfs_slice record)
{
    return wfs_slice_is(record, "model.json");
}

/* Zipping a folder by hand may put several checkpoints into one archive. */
static int omit_others(wfs_builder *builder, const wfs_torch_zip *zip, wfs_error *error)
{
    for (size_t i = 0; i < zip->zip.count; i++) {
        const char *path = zip->zip.members[i].name.bytes;
        const char *name = wfs_path_name(path);
        bool is_own = strncmp(path, zip->path.data, zip->root_length) == 0;
        if (!is_own && (is_pickle(wfs_slice_of(name)) || wfs_is_named_weights(name)))
            WFS_TRY(
                wfs_builder_omit(builder, error, "zip member %s is left out; " WFS_UNZIP, path));
    }
    return 0;
}

int wfs_torch_read_zip(wfs_builder *builder, wfs_error *error)
{
    WFS_AUTO(wfs_torch_zip) zip = {0};
    WFS_TRY(wfs_zip_read(&zip.zip, builder, wfs_region_of_file(builder->source).extent, error));
    wfs_torch torch = {builder, .cost = &(wfs_walk_cost){{0}}};
    if (find_root(&zip, is_pickle)) {
        WFS_TRY(read_pickles(torch, &zip, error));
        return omit_others(builder, &zip, error);
    }
    if (find_root(&zip, is_early_script))
        return wfs_builder_fail(
            builder, error,
            "TorchScript of PyTorch 1.2 or older, which weightfs does not read; "
            "load it with torch.jit.load, and save its state_dict");
    if (!find_root(&zip, wfs_torch_is_export))
        return fail_without_pickle(builder, error);
    WFS_TRY(read_byte_order(&zip, &torch, error));
    return wfs_torch_read_export(&torch, &zip, error);
}

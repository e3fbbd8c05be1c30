/* The zip that torch.save writes, of a pickle and its storages. TorchScript adds code, which is
 * never read, and a second pickle with the code's constants. */
#include "base/path.h"
#include "format/files/unread.h"
#include "format/pytorch/containers.h"

/* What TorchScript's code calls its constants. */
#define CONSTANTS "CONSTANTS"

typedef struct storages {
    const wfs_archive *zip;
    const char *folder; /* that has those of the present pickle */
} storages;

static const wfs_extent *find_storage(void *container, wfs_slice key)
{
    const storages *s = container;
    const wfs_member *member = wfs_archive_find(s->zip, s->folder, key);
    return member ? &member->extent : NULL;
}

static bool is_pickle(wfs_slice record)
{
    return wfs_slice_is(record, "data.pkl");
}

/* The records lie in one folder of any name, which this finds by one that IS_SIGN accepts. Early
 * exported programs have no folder. */
static bool find_root(wfs_archive *zip, bool (*is_sign)(wfs_slice))
{
    for (size_t i = 0; i < zip->count; i++) {
        wfs_slice name = zip->members[i].name;
        const char *slash = strchr(name.bytes, '/');
        size_t length = slash ? (size_t)(slash + 1 - name.bytes) : 0;
        zip->root = (wfs_slice){name.bytes, length};
        if (is_sign((wfs_slice){name.bytes + length, name.length - length}))
            return true;
    }
    return false;
}

static int read_byte_order(const wfs_archive *zip, wfs_torch *torch, wfs_error *error)
{
    char order[8] = "";
    const wfs_member *record = wfs_archive_find(zip, "", wfs_slice_of("byteorder"));
    if (!record)
        return 0;
    WFS_TRY(wfs_extent_read_start(&record->extent, torch->builder->source, order,
                                  wfs_min(record->extent.size, sizeof(order) - 1), error));
    torch->big_endian = strcmp(order, "big") == 0;
    if (!torch->big_endian && strcmp(order, "little") != 0)
        return wfs_builder_fail(torch->builder, error, "the byte order %s is unknown", order);
    return 0;
}

static int read_record(wfs_torch torch, const char *name, storages s, wfs_error *error)
{
    const wfs_member *record = wfs_archive_find(s.zip, "", wfs_slice_of(name));
    if (!record)
        return 0;
    wfs_region region = wfs_region_of(record->extent);
    torch.find_storage = find_storage;
    torch.container = &s;
    return wfs_torch_read_pickle(&torch, &region, NULL, error);
}

static int read_pickles(wfs_torch torch, const wfs_archive *zip, wfs_error *error)
{
    WFS_TRY(read_byte_order(zip, &torch, error));
    WFS_TRY(read_record(torch, "data.pkl", (storages){zip, "data/"}, error));
    torch.prefix = wfs_slice_of(CONSTANTS);
    return read_record(torch, "constants.pkl", (storages){zip, "constants/"}, error);
}

static int fail_without_pickle(const wfs_builder *builder, wfs_error *error)
{
    return wfs_builder_fail(
        builder, error,
        "a zip archive without a data.pkl, so not a PyTorch checkpoint; " WFS_UNZIP);
}

int wfs_torch_read_saved(const wfs_torch *like, wfs_extent where, wfs_error *error)
{
    WFS_AUTO(wfs_archive) zip = {0};
    WFS_TRY(wfs_zip_read(&zip, like->builder, where, error));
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
static int omit_others(wfs_builder *builder, const wfs_archive *zip, wfs_error *error)
{
    for (size_t i = 0; i < zip->count; i++) {
        const char *path = zip->members[i].name.bytes;
        const char *name = wfs_path_name(path);
        bool is_own = strncmp(path, zip->root.bytes, zip->root.length) == 0;
        if (!is_own && (is_pickle(wfs_slice_of(name)) || wfs_is_named_weights(name)))
            WFS_TRY(
                wfs_builder_omit(builder, error, "zip member %s is left out; " WFS_UNZIP, path));
    }
    return 0;
}

int wfs_torch_read_zip(wfs_builder *builder, wfs_error *error)
{
    WFS_AUTO(wfs_archive) zip = {0};
    WFS_TRY(wfs_zip_read(&zip, builder, wfs_region_of_file(builder->source).extent, error));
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

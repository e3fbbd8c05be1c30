/* The PyTorch reader: tells its containers apart. */
#include "format/pytorch/containers.h"

static bool is_legacy(const wfs_head *head)
{
    return wfs_torch_is_legacy((wfs_slice){(const char *)head->bytes, head->length});
}

static bool is_pickle(const wfs_head *head)
{
    return head->length > 2 && head->bytes[0] == 0x80 && head->bytes[1] >= 2 && head->bytes[1] <= 5;
}

/* torch aligns a member's data with an extra field "FB", which follows its NAME in HEAD. */
static bool is_aligned_by_torch(const wfs_head *head, wfs_slice name)
{
    size_t end = (size_t)(name.bytes + name.length - (const char *)head->bytes);
    return wfs_slice_starts((wfs_slice){name.bytes + name.length, head->length - end}, "FB");
}

/* torch writes the pickle first, or TorchScript's extra files. Zipping the folder again may put any
 * of its members there. */
static bool is_zip(const wfs_head *head)
{
    static const char *const signs[] = {
        "/data",      "/version",         "/byteorder",          "/code/",
        "/.data/",    "/.format_version", "/.storage_alignment", "/extra/",
        "/constants", "/archive_format",  "serialized_exported"};
    wfs_slice name;
    if (!wfs_zip_first_name(head, &name))
        return false;
    if (wfs_slice_ends(name, ".npy"))
        return is_aligned_by_torch(head, name);
    for (size_t i = 0; i < WFS_COUNT(signs); i++)
        if (wfs_head_has(head, signs[i]))
            return true;
    return false;
}

static bool recognises(const wfs_head *head)
{
    return is_zip(head) || is_pickle(head) || wfs_is_tar(head);
}

/* Anything may be pickled, zipped or in a tar. joblib's files start as pickles do, but are none. */
static wfs_claim claims(const wfs_head *head)
{
    wfs_slice name;
    if (is_legacy(head) ||
        (wfs_zip_first_name(head, &name) && !wfs_slice_starts(name, "serialized_")))
        return WFS_CLAIM_PRIMARY;
    if (!is_pickle(head) && wfs_is_tar(head))
        return wfs_torch_is_tar(head) ? WFS_CLAIM_SECONDARY : WFS_CLAIM_NONE;
    bool has_tensors = wfs_head_has(head, "torch._") || wfs_head_has(head, "torch.nn") ||
                       wfs_head_has(head, "torch_utils") || wfs_head_has(head, "numpy.");
    if (is_pickle(head) && (!has_tensors || wfs_head_has(head, "joblib")))
        return WFS_CLAIM_NONE;
    return WFS_CLAIM_SECONDARY;
}

static int read_tar(wfs_builder *builder, const wfs_head *head, wfs_error *error)
{
    WFS_AUTO(wfs_archive) tar = {0};
    WFS_TRY(wfs_tar_read(&tar, builder, error));
    if (wfs_torch_is_tar(head))
        return wfs_torch_read_tar(builder, &tar, error);
    return wfs_torch_read_nemo(builder, &tar, error);
}

static int read_container(wfs_builder *builder, const wfs_head *head, wfs_error *error)
{
    wfs_region file = wfs_region_of_file(builder->source);
    if (is_legacy(head))
        return wfs_torch_read_legacy(builder, file.extent, error);
    if (is_zip(head))
        return wfs_torch_read_zip(builder, error);
    if (!is_pickle(head))
        return read_tar(builder, head, error);
    return wfs_torch_read_pickle(&(wfs_torch){builder, .cost = &(wfs_walk_cost){{0}}}, &file, NULL,
                                 error);
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    size_t first = builder->manifest->tensor_count;
    WFS_TRY(read_container(builder, builder->head, error));
    wfs_builder_sort(builder, first);
    return 0;
}

const wfs_reader wfs_torch_reader = {"pytorch", recognises, read_file, .claims = claims};

/* NeMo's archive: a tar of a configuration, a tokenizer's files, and the weights. Those are a file
 * of torch.save's, or else a distributed checkpoint. */
#include "base/path.h"
#include "format/files/unread.h"
#include "format/pytorch/containers.h"

#define SAVED "model_weights.ckpt"
#define DISTRIBUTED_FOLDER "model_weights/"

static int read_saved(wfs_builder *builder, wfs_extent where, wfs_error *error)
{
    char start[64];
    size_t length = wfs_min(where.size, sizeof(start));
    WFS_TRY(wfs_source_read(builder->source, where.file_offset, start, length, error));
    if (wfs_torch_is_legacy((wfs_slice){start, length}))
        return wfs_torch_read_legacy(builder, where, error);
    if (!wfs_slice_starts((wfs_slice){start, length}, "PK"))
        return wfs_builder_fail(builder, error,
                                "its " SAVED
                                " is no file of torch.save's; unpack it with `tar -xf`, "
                                "and name that");
    return wfs_torch_read_saved(&(wfs_torch){builder, .cost = &(wfs_walk_cost){{0}}}, where, error);
}

/* An archive may carry further models, such as a vocoder's. FOLDER is that of the weights, if any.
 */
static int omit_others(wfs_builder *builder, const wfs_archive *tar, const wfs_member *weights,
                       const char *folder, wfs_error *error)
{
    for (size_t i = 0; i < tar->count; i++) {
        const wfs_member *member = &tar->members[i];
        bool is_replaced = wfs_archive_find(tar, "", member->name) != member;
        if (member == weights || is_replaced ||
            !wfs_is_named_weights(wfs_path_name(member->name.bytes)))
            continue;
        if (folder && wfs_slice_starts(member->name, folder))
            continue;
        WFS_TRY(wfs_builder_omit(builder, error,
                                 "its member %s is left out; unpack it with `tar -xf` to read that",
                                 member->name.bytes));
    }
    return 0;
}

static int fail_without_weights(const wfs_builder *builder, const wfs_archive *tar,
                                wfs_error *error)
{
    for (size_t i = 0; i < tar->count; i++)
        if (wfs_has_suffix(tar->members[i].name.bytes, "/" SAVED) &&
            strstr(tar->members[i].name.bytes, "_rank_"))
            return wfs_builder_fail(builder, error,
                                    "a NeMo archive with a file for each rank, such as %s, which "
                                    "do not say how they are joined; have NeMo save it for one "
                                    "rank, or unpack it with `tar -xf` to read a rank's pieces",
                                    tar->members[i].name.bytes);
    return wfs_builder_fail(builder, error, WFS_UNREAD_TAR);
}

int wfs_torch_read_nemo(wfs_builder *builder, const wfs_archive *tar, wfs_error *error)
{
    const wfs_member *saved = wfs_archive_find(tar, "", wfs_slice_of(SAVED));
    if (saved) {
        WFS_TRY(read_saved(builder, saved->extent, error));
        return omit_others(builder, tar, saved, NULL, error);
    }
    const wfs_member *head =
        wfs_archive_find(tar, DISTRIBUTED_FOLDER, wfs_slice_of(WFS_DISTRIBUTED_HEAD));
    if (!head)
        return fail_without_weights(builder, tar, error);
    WFS_TRY(wfs_torch_read_distributed(builder, head->extent, tar, DISTRIBUTED_FOLDER, error));
    return omit_others(builder, tar, head, DISTRIBUTED_FOLDER, error);
}

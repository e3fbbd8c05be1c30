#include "ctl/write/predecessors.h"

#include "base/path.h"
#include "format/files/file_name.h"
#include "source/store.h"

/* In the order of their removal, so that nothing leads to a set that is half gone. */
typedef enum role {
    INDEX,
    WHOLE,
    SHARD,
    UNRELATED,
} role;

typedef struct settling {
    const wfs_succession *succession;
    wfs_outputs *outputs;
    wfs_audience *audience;
    wfs_table new_names;
} settling;

static void settling_clear(settling *s)
{
    wfs_table_clear(&s->new_names);
}

static role role_of(const char *name, const char *checkpoint)
{
    char found[NAME_MAX + 1];
    wfs_numbering numbering;
    if (strcmp(name, checkpoint) == 0)
        return WHOLE;
    if (wfs_index_name(name, found))
        return strcmp(found, checkpoint) == 0 ? INDEX : UNRELATED;
    if (wfs_shard_name(name, &numbering, found) && strcmp(found, checkpoint) == 0)
        return SHARD;
    return UNRELATED;
}

static bool is_input(const wfs_manifest *manifest, const struct stat *status)
{
    for (size_t i = 0; i <= manifest->source_count; i++) {
        const wfs_source *source =
            i < manifest->source_count ? manifest->sources[i] : manifest->index;
        if (source && wfs_source_stamp(source)->inode == status->st_ino &&
            wfs_source_stamp(source)->device == status->st_dev)
            return true;
    }
    return false;
}

static int check_replaceable(const settling *s, const char *path, wfs_error *error)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return 0;
    if (!S_ISREG(status.st_mode))
        return wfs_fail(error, EEXIST, "%s: it is no regular file, which is never replaced", path);
    if (is_input(s->succession->input, &status))
        return wfs_fail(
            error, EEXIST,
            "%s: it is a file that the checkpoint is read from, which is never replaced", path);
    wfs_audience_narrow(s->audience, path, &status);
    return 0;
}

static int supersede(const settling *s, const char *name, role kind, bool is_packed,
                     wfs_error *error)
{
    const wfs_succession *succession = s->succession;
    int prefix = (int)(wfs_path_name(succession->path) - succession->path);
    WFS_AUTOFREE char *path = wfs_format("%.*s%s", prefix, succession->path, name);
    struct stat status;
    if (!path)
        return wfs_fail_memory(error);
    /* Shards that are joined in their own directory stay. With no index, the file has the name. */
    if (kind == SHARD && succession->count == 1 && stat(path, &status) == 0 &&
        is_input(succession->input, &status))
        return 0;
    if (is_packed)
        return wfs_fail(error, EEXIST,
                        "%s: it exists, and has the same checkpoint's name; move it away first",
                        path);
    WFS_TRY(check_replaceable(s, path, error));
    if (!s->outputs->may_replace)
        return wfs_fail(
            error, EEXIST,
            "%s: it exists, and has the same checkpoint's name; choose another name, or "
            "give --force to remove it",
            path);
    return wfs_outputs_supersede(s->outputs, path, error);
}

/* A packed file counts as its original, which hides it if that is written. */
static int supersede_all(const settling *s, const wfs_text *names, role kind, wfs_error *error)
{
    const char *checkpoint = wfs_path_name(s->succession->path);
    for (size_t at = 0; at < names->length; at += strlen(names->data + at) + 1) {
        char original[NAME_MAX + 1];
        const char *name = names->data + at;
        bool is_packed = wfs_packed_name(name, original);
        const char *meant = is_packed ? original : name;
        if (role_of(meant, checkpoint) == kind &&
            !wfs_table_key(&s->new_names, meant, strlen(meant)))
            WFS_TRY(supersede(s, name, kind, is_packed, error));
    }
    return 0;
}

int wfs_predecessors_settle(const wfs_succession *succession, wfs_outputs *outputs,
                            wfs_audience *audience, wfs_error *error)
{
    WFS_AUTO(settling) s = {succession, outputs, audience};
    WFS_AUTO(wfs_text) names = {0};
    for (size_t i = 0; i < succession->count; i++) {
        const char *name = wfs_path_name(succession->files[i]);
        WFS_TRY(check_replaceable(&s, succession->files[i], error));
        WFS_TRY(wfs_outputs_check(outputs, succession->files[i], error));
        if (!wfs_table_set(&s.new_names, name, strlen(name), 0))
            return wfs_fail_memory(error);
    }
    WFS_TRY(wfs_store_list(NULL, succession->directory, &names, error));
    for (role kind = INDEX; kind < UNRELATED; kind++)
        WFS_TRY(supersede_all(&s, &names, kind, error));
    return 0;
}

#include "ctl/write/bases.h"

#include <libgen.h>

#include "base/path.h"
#include "discover/members.h"
#include "discover/search.h"
#include "format/parse.h"
#include "format/safetensors/based.h"
#include "source/stores/remote_store.h"

void wfs_bases_clear(wfs_bases *bases)
{
    for (size_t i = 0; i < bases->count; i++) {
        wfs_base *base = bases->all[i];
        wfs_manifest_unref(base->manifest);
        free(base->below);
        free(base->path);
        free(base->recorded);
        free(base);
    }
    free(bases->all);
}

/* Sets BASE to the entry for ITEM's directory, which starts with nothing else. */
static int entry_for(wfs_bases *bases, const wfs_item *item, wfs_base **base, wfs_error *error)
{
    wfs_slice below = {item->below, (size_t)(wfs_path_name(item->below) - item->below)};
    for (size_t i = bases->count; i-- > 0;)
        if (wfs_slice_is(below, (*base = bases->all[i])->below))
            return 0;
    WFS_AUTOFREE wfs_base *fresh = calloc(1, sizeof(*fresh));
    if (!fresh || !wfs_grow(&bases->all, bases->count, sizeof(wfs_base *)) ||
        !(fresh->below = strndup(below.bytes, below.length)))
        return wfs_fail_memory(error);
    *base = bases->all[bases->count++] = WFS_STEAL(fresh);
    return 0;
}

int wfs_bases_find(wfs_bases *bases, const wfs_item *item, wfs_source *source, wfs_base **base,
                   wfs_error *error)
{
    WFS_AUTO(wfs_spot) spot = {0};
    WFS_TRY(entry_for(bases, item, base, error));
    if ((*base)->manifest)
        return 0;
    WFS_TRY(wfs_spot_look(&spot, wfs_store_of(source), item->path, error));
    (*base)->manifest = wfs_base_parse(spot.fileset, source, error);
    return (*base)->manifest ? 0 : wfs_fail_with(error, error);
}

/* Of edits and differences. */
static size_t depth_of(const wfs_fileset *fileset)
{
    size_t depth = 0;
    for (size_t i = 0; i < fileset->member_count; i++)
        depth = wfs_max(depth, 1 + depth_of(fileset->members[i]));
    return depth;
}

/* The real path that the directory BELOW in OUT will have, with a slash at its end; or NULL. */
static char *future_directory(const char *out, const char *below)
{
    char real[PATH_MAX];
    if (realpath(out, real))
        return wfs_format("%s/%s", real, below);
    WFS_AUTOFREE char *parent = strdup(out);
    WFS_AUTOFREE char *name = strdup(out);
    if (!parent || !name || !realpath(dirname(parent), real))
        return NULL;
    return wfs_format("%s/%s/%s", real[1] ? real : "", basename(name), below);
}

/* The shortest way to the real PATH from the real DIRECTORY, which ends in a slash. */
static char *way_from(const char *directory, const char *path)
{
    WFS_AUTO(wfs_text) way = {0};
    size_t shared = 0;
    for (size_t i = 0; directory[i] && directory[i] == path[i]; i++)
        shared = directory[i] == '/' ? i + 1 : shared;
    for (const char *at = directory + shared; *at; at++)
        wfs_text_puts(&way, *at == '/' ? "../" : "");
    wfs_text_puts(&way, path + shared);
    return wfs_text_take(&way);
}

/* ID stands for TOP in the Hub's cache, and is the same on every machine. It may be NULL. */
static int name_base(wfs_base *base, const char *id, const char *top, const char *out,
                     wfs_error *error)
{
    char real[PATH_MAX];
    struct stat status;
    if (id && (stat(top, &status) < 0 || !S_ISDIR(status.st_mode))) {
        base->recorded = strdup(id);
    } else if (id && realpath(top, real) && wfs_path_within(base->path, real)) {
        base->recorded = wfs_format("%s%s", id, base->path + strlen(real));
    } else {
        WFS_AUTOFREE char *directory = future_directory(out, base->below);
        if (!directory)
            return errno == ENOMEM ? wfs_fail_memory(error) : wfs_fail(error, errno, "%s: %m", out);
        base->recorded = way_from(directory, base->path);
    }
    if (!base->recorded)
        return wfs_fail_memory(error);
    if (strpbrk(base->recorded, "\r\n"))
        return wfs_fail(error, EINVAL, "%s: a base's path must fit on one line", base->path);
    return 0;
}

/* A pipeline's component has its base in the same place below TOP. */
static int look_for(wfs_spot *spot, const char *top, const char *below, wfs_error *error)
{
    struct stat status;
    WFS_AUTOFREE char *path = wfs_path_join(top, below);
    if (!path)
        return wfs_fail_memory(error);
    if (*below && stat(path, &status) == 0)
        WFS_TRY(wfs_spot_look(spot, NULL, path, error));
    return spot->fileset ? 0 : wfs_spot_look(spot, NULL, top, error);
}

int wfs_bases_choose(wfs_bases *bases, const char *name, const wfs_inventory *inventory,
                     const wfs_item *item, const char *out, wfs_base **chosen, wfs_error *error)
{
    size_t known = bases->count;
    WFS_TRY(entry_for(bases, item, chosen, error));
    wfs_base *base = *chosen;
    if (bases->count == known)
        return 0;
    if (wfs_is_url(name))
        return wfs_fail(
            error, ENOTSUP,
            "a base cannot be a URL; give the directory that `weightfsctl fetch` prints");
    WFS_AUTOFREE char *cached = wfs_hub_find(name);
    WFS_AUTO(wfs_spot) spot = {0};
    WFS_TRY(look_for(&spot, cached ? cached : name, base->below, error));
    const wfs_fileset *fileset = spot.fileset;
    if (!fileset)
        return 0;
    size_t head = fileset->file_count > fileset->source_count ? fileset->source_count : 0;
    if (!(base->path = wfs_path_join(fileset->directory, fileset->files[head].name)))
        return wfs_fail_memory(error);
    char real[PATH_MAX];
    if (!inventory->store && realpath(inventory->top, real) && wfs_path_within(base->path, real))
        return wfs_fail(error, EINVAL,
                        "%s: the base is among what is to be packed, so the result could not take "
                        "the place of that",
                        base->path);
    if (depth_of(fileset) >= WFS_MAX_NESTING)
        return wfs_fail(error, EINVAL,
                        "%s: differences and edits would nest deeper than the limit of %d; give an "
                        "earlier base",
                        base->path, WFS_MAX_NESTING);
    if (!(base->manifest = wfs_fileset_parse(fileset, error)))
        return wfs_fail_with(error, error);
    return name_base(base, cached ? name : NULL, cached, out, error);
}

int wfs_base_record(const wfs_base *base, const char *out, wfs_outputs *outputs, uint64_t *size,
                    wfs_error *error)
{
    WFS_AUTOFREE char *below = wfs_format("%s" WFS_BASE_FILE, base->below);
    WFS_AUTOFREE char *path = below ? wfs_path_join(out, below) : NULL;
    WFS_AUTOFREE char *line = wfs_format("%s\n", base->recorded);
    if (!path || !line)
        return wfs_fail_memory(error);
    *size += strlen(line);
    WFS_TRY(wfs_outputs_add_file(outputs, path, strlen(line), 0666, error));
    return wfs_output_write(&outputs->files[outputs->count - 1], 0, line, strlen(line), error);
}

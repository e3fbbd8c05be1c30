#include "lib/checkpoint.h"

#include "base/size.h"
#include "format/builder.h"
#include "format/describe.h"
#include "lib/mount.h"
#include "lib/waiting.h"

static void *fail_stopped(wfs_error *error)
{
    return wfs_fail_null(error, ECANCELED, "opening the checkpoint was stopped");
}

static int describe(const wfs_location *location, uint32_t subject, wfs_text *out, wfs_error *error)
{
    return wfs_mount_describe(location->fd, location->path, subject, location->info.header.version,
                              out, error);
}

static wfs_manifest *manifest_from_mount(wfs_checkpoint *checkpoint, wfs_error *error)
{
    const struct wfs_ioc_info *info = &checkpoint->location.info;
    WFS_AUTO(wfs_text) records = {0};
    if (describe(&checkpoint->location, WFS_DESCRIBE_TENSORS, &records, error) < 0)
        return NULL;
    WFS_AUTOPTR(wfs_manifest) manifest = wfs_manifest_from_records(
        records.data, records.length, info->header.version, info->size, error);
    WFS_AUTO(wfs_text) omissions = {0};
    if (!manifest || describe(&checkpoint->location, WFS_DESCRIBE_OMISSIONS, &omissions, error) < 0)
        return NULL;
    for (size_t at = 0; at < omissions.length; at += strlen(omissions.data + at) + 1)
        if (wfs_manifest_omit(manifest, error, "%s", omissions.data + at) < 0)
            return NULL;
    return WFS_STEAL(manifest);
}

/* Those of a mounted checkpoint. NULL if the daemon's path leads nowhere from here, or to something
 * else. A URL is never followed: whoever made the mount would choose where our credentials go. */
static wfs_fileset *find_source(wfs_checkpoint *checkpoint)
{
    WFS_AUTO(wfs_text) path = {0};
    WFS_AUTO(wfs_spot) spot = {0};
    wfs_error ignored;
    if (describe(&checkpoint->location, WFS_DESCRIBE_SOURCE, &path, &ignored) < 0 ||
        path.data[0] != '/' || wfs_spot_look_at_head(&spot, NULL, path.data, &ignored) < 0 ||
        spot.fileset->version != checkpoint->location.info.header.version)
        return NULL;
    return WFS_STEAL(spot.fileset);
}

/* Sets `readable` to the files behind the mount, or to those of them that hold NAMES, if it can. */
static void look_at_source(wfs_checkpoint *checkpoint, const wfs_slice *names, size_t count)
{
    if (checkpoint->has_looked)
        return;
    checkpoint->has_looked = true;
    const struct wfs_ioc_info *info = &checkpoint->location.info;
    wfs_error ignored;
    WFS_AUTOPTR(wfs_fileset) fileset = find_source(checkpoint);
    WFS_AUTOPTR(wfs_manifest) manifest =
        fileset ? wfs_fileset_parse_for(fileset, names, count) : NULL;
    if (fileset && !manifest && (manifest = wfs_fileset_parse(fileset, &ignored)) &&
        (manifest->tensor_count != info->count || manifest->layout_size != info->size))
        return;
    checkpoint->reads_source = manifest != NULL;
    checkpoint->readable = WFS_STEAL(manifest);
}

/* What the caller is about to copy: the tensors of these names, or any if there are none. */
typedef struct purpose {
    const wfs_slice *names;
    size_t count;
} purpose;

/* For this and the next, WANTED may be NULL. */
static wfs_manifest *list_files(wfs_checkpoint *checkpoint, const purpose *wanted, wfs_error *error)
{
    const wfs_fileset *fileset = checkpoint->location.fileset;
    if (wanted)
        checkpoint->readable = wfs_fileset_parse_for(fileset, wanted->names, wanted->count);
    if (!checkpoint->readable)
        checkpoint->readable = wfs_fileset_parse(fileset, error);
    checkpoint->has_looked = true;
    return checkpoint->readable ? wfs_manifest_ref(checkpoint->readable) : NULL;
}

static wfs_manifest *list_mounted(wfs_checkpoint *checkpoint, const purpose *wanted,
                                  wfs_error *error)
{
    if (checkpoint->engine->devices.settings.verbose &&
        !(checkpoint->location.info.features & WFS_FEATURE_PLAIN_COPIES))
        wfs_log("%s: the mount's options for copies apply to its resident copies and its ioctl; "
                "this process copies with its own",
                checkpoint->location.path);
    if (wanted)
        look_at_source(checkpoint, wanted->names, wanted->count);
    return checkpoint->readable ? wfs_manifest_ref(checkpoint->readable)
                                : manifest_from_mount(checkpoint, error);
}

static wfs_checkpoint *open_at(wfs_engine *engine, wfs_location *location, const purpose *wanted,
                               wfs_error *error)
{
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = calloc(1, sizeof(*checkpoint));
    if (!checkpoint)
        return wfs_fail_memory_null(error);
    pthread_mutex_init(&checkpoint->lock, NULL);
    checkpoint->location = *location;
    *location = WFS_NO_LOCATION;
    checkpoint->engine = engine ? wfs_engine_ref(engine) : wfs_engine_new(NULL, error);
    if (!checkpoint->engine)
        return NULL;
    if (checkpoint->location.in_mount)
        checkpoint->manifest = list_mounted(checkpoint, wanted, error);
    else
        checkpoint->manifest = list_files(checkpoint, wanted, error);
    return checkpoint->manifest ? WFS_STEAL(checkpoint) : NULL;
}

/* A look that was stopped can pass for a file that is missing, so no result counts after one. */
static wfs_checkpoint *open_path(wfs_engine *engine, const char *path, const purpose *wanted,
                                 wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    WFS_WAITING(waiting, NULL);
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = NULL;
    if (wfs_location_find(&location, path, error) == 0)
        checkpoint = open_at(engine, &location, wanted, error);
    return waiting.is_stopped ? fail_stopped(error) : WFS_STEAL(checkpoint);
}

wfs_checkpoint *wfs_checkpoint_at(wfs_engine *engine, wfs_location *location, wfs_error *error)
{
    return open_at(engine, location, NULL, error);
}

wfs_checkpoint *wfs_checkpoint_open(wfs_engine *engine, const char *path, wfs_error *error)
{
    return open_path(engine, path, NULL, error);
}

wfs_checkpoint *wfs_checkpoint_open_to_copy(wfs_engine *engine, const char *path,
                                            const wfs_name *names, size_t count, wfs_error *error)
{
    WFS_AUTOFREE wfs_slice *slices = calloc(count + 1, sizeof(*slices));
    if (!slices)
        return wfs_fail_memory_null(error);
    for (size_t i = 0; i < count; i++)
        slices[i] = (wfs_slice){names[i].bytes, names[i].length};
    return open_path(engine, path, &(purpose){slices, count}, error);
}

void wfs_checkpoint_close(wfs_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    wfs_manifest_unref(checkpoint->readable);
    wfs_manifest_unref(checkpoint->manifest);
    wfs_location_clear(&checkpoint->location);
    wfs_engine_unref(checkpoint->engine);
    pthread_mutex_destroy(&checkpoint->lock);
    free(checkpoint);
}

size_t wfs_checkpoint_count(const wfs_checkpoint *checkpoint)
{
    return checkpoint->manifest->tensor_count;
}

const wfs_tensor *wfs_checkpoint_tensor(const wfs_checkpoint *checkpoint, size_t index)
{
    return index < checkpoint->manifest->tensor_count ? &checkpoint->manifest->tensors[index].info
                                                      : NULL;
}

int64_t wfs_checkpoint_find(const wfs_checkpoint *checkpoint, const char *name, size_t name_length)
{
    uint32_t index = wfs_table_get(&checkpoint->manifest->by_name, name, name_length);
    return index == WFS_ABSENT ? -1 : (int64_t)index;
}

uint64_t wfs_checkpoint_layout_size(const wfs_checkpoint *checkpoint)
{
    return checkpoint->manifest->layout_size;
}

const char *wfs_checkpoint_omission(const wfs_checkpoint *checkpoint, size_t index)
{
    return index < checkpoint->manifest->omission_count ? checkpoint->manifest->omissions[index]
                                                        : NULL;
}

const char *wfs_checkpoint_path(const wfs_checkpoint *checkpoint)
{
    return checkpoint->location.path;
}

bool wfs_checkpoint_in_mount(const wfs_checkpoint *checkpoint)
{
    return checkpoint->location.in_mount;
}

/* A mount makes the document itself. Files come with their MANIFEST, or else with their PROBLEM. */
static char *json_of(const wfs_location *location, const wfs_manifest *manifest,
                     const char *problem, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    if (location->fileset)
        wfs_describe_json(&json, location->fileset, manifest, problem);
    else if (describe(location, WFS_DESCRIBE_META, &json, error) < 0)
        return NULL;
    char *taken = wfs_text_take(&json);
    return taken ? taken : wfs_fail_memory_null(error);
}

char *wfs_checkpoint_json(wfs_checkpoint *checkpoint, wfs_error *error)
{
    WFS_LOCK(&checkpoint->lock);
    return json_of(&checkpoint->location, checkpoint->manifest, NULL, error);
}

/* A checkpoint that cannot be read has no directory to ask. ERROR stays if this fails too. */
static char *read_meta(const wfs_location *location)
{
    WFS_AUTOFREE char *stem = wfs_location_in_view(location->path, "meta");
    WFS_AUTOFREE char *path = stem ? wfs_format("%s.json", stem) : NULL;
    WFS_AUTOPTR(wfs_source) source = path ? wfs_source_find(path, NULL) : NULL;
    WFS_AUTOFREE char *json = source ? calloc(1, wfs_source_size(source) + 1) : NULL;
    return json && wfs_source_read(source, 0, json, wfs_source_size(source), NULL) == 0
               ? WFS_STEAL(json)
               : NULL;
}

static char *describe_path(const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    int result = wfs_location_find(&location, path, error);
    if (result < 0)
        return result == -EIO && location.in_mount ? read_meta(&location) : NULL;
    WFS_AUTOPTR(wfs_manifest) manifest = NULL;
    if (location.fileset && !(manifest = wfs_fileset_parse(location.fileset, error)) &&
        error->code != EIO)
        return NULL;
    return json_of(&location, manifest, manifest ? NULL : error->message, error);
}

char *wfs_path_json(const char *path, wfs_error *error)
{
    wfs_error unwanted;
    WFS_WAITING(waiting, NULL);
    WFS_AUTOFREE char *json = describe_path(path, error ? error : &unwanted);
    return waiting.is_stopped ? fail_stopped(error) : WFS_STEAL(json);
}

/* Through the descriptor, which stays with this version of the checkpoint. */
static wfs_manifest *manifest_from_tensor_files(wfs_checkpoint *checkpoint, wfs_error *error)
{
    WFS_AUTOPTR(wfs_manifest) manifest = manifest_from_mount(checkpoint, error);
    for (size_t i = 0; manifest && i < manifest->tensor_count; i++) {
        wfs_manifest_tensor *stored = &manifest->tensors[i];
        WFS_AUTOPTR(wfs_source) source = wfs_source_find_at(
            checkpoint->location.fd, checkpoint->location.path, stored->file, error);
        if (!source)
            return NULL;
        stored->source = (uint32_t)i;
        if (!WFS_APPEND(manifest->sources, manifest->source_count, WFS_STEAL(source)))
            return wfs_fail_memory_null(error);
    }
    return WFS_STEAL(manifest);
}

const wfs_manifest *wfs_checkpoint_readable(wfs_checkpoint *checkpoint, wfs_error *error)
{
    WFS_LOCK(&checkpoint->lock);
    look_at_source(checkpoint, NULL, 0);
    if (!checkpoint->readable)
        checkpoint->readable = manifest_from_tensor_files(checkpoint, error);
    return checkpoint->readable;
}

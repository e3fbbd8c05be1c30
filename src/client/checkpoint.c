#include "client/checkpoint.h"

#include "client/mount.h"
#include "core/size.h"
#include "format/builder.h"
#include "format/describe.h"

static int describe(wfs_checkpoint *checkpoint, uint32_t subject, wfs_text *out, wfs_error *error)
{
    const wfs_place *place = &checkpoint->place;
    return wfs_mount_describe(place->fd, place->path, subject, place->info.header.version, out,
                              error);
}

static wfs_model *model_from_mount(wfs_checkpoint *checkpoint, wfs_error *error)
{
    const struct wfs_ioc_info *info = &checkpoint->place.info;
    WFS_AUTO(wfs_text) records = {0};
    if (describe(checkpoint, WFS_DESCRIBE_TENSORS, &records, error) < 0)
        return NULL;
    WFS_AUTOPTR(wfs_model) model = wfs_model_from_records(records.data, records.length,
                                                          info->header.version, info->size, error);
    WFS_AUTO(wfs_text) omissions = {0};
    if (!model || (info->features & WFS_FEATURE_OMISSIONS &&
                   describe(checkpoint, WFS_DESCRIBE_OMISSIONS, &omissions, error) < 0))
        return NULL;
    for (size_t at = 0; at < omissions.length; at += strlen(omissions.data + at) + 1)
        if (wfs_model_omit(model, error, "%s", omissions.data + at) < 0)
            return NULL;
    return WFS_STEAL(model);
}

wfs_checkpoint *wfs_checkpoint_at(wfs_engine *engine, wfs_place *place, wfs_error *error)
{
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = calloc(1, sizeof(*checkpoint));
    if (!checkpoint)
        return wfs_fail_memory_null(error);
    pthread_mutex_init(&checkpoint->lock, NULL);
    checkpoint->place = *place;
    *place = WFS_NO_PLACE;
    checkpoint->engine = engine ? wfs_engine_ref(engine) : wfs_engine_new(NULL, error);
    if (!checkpoint->engine)
        return NULL;
    checkpoint->model = wfs_checkpoint_is_mounted(checkpoint)
                            ? model_from_mount(checkpoint, error)
                            : wfs_candidate_parse(checkpoint->place.candidate, error);
    return checkpoint->model ? WFS_STEAL(checkpoint) : NULL;
}

wfs_checkpoint *wfs_checkpoint_open(wfs_engine *engine, const char *path, wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    WFS_AUTO(wfs_place) place = WFS_NO_PLACE;
    return wfs_place_find(&place, path, error) < 0 ? NULL
                                                   : wfs_checkpoint_at(engine, &place, error);
}

void wfs_checkpoint_close(wfs_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    wfs_model_unref(checkpoint->readable);
    wfs_model_unref(checkpoint->model);
    wfs_place_clear(&checkpoint->place);
    wfs_engine_unref(checkpoint->engine);
    pthread_mutex_destroy(&checkpoint->lock);
    free(checkpoint);
}

size_t wfs_checkpoint_count(const wfs_checkpoint *checkpoint)
{
    return checkpoint->model->item_count;
}

const wfs_tensor *wfs_checkpoint_tensor(const wfs_checkpoint *checkpoint, size_t index)
{
    return index < checkpoint->model->item_count ? &checkpoint->model->items[index].tensor : NULL;
}

int64_t wfs_checkpoint_find(const wfs_checkpoint *checkpoint, const char *name, size_t name_length)
{
    uint32_t index = wfs_table_get(&checkpoint->model->by_name, name, name_length);
    return index == WFS_ABSENT ? -1 : (int64_t)index;
}

uint64_t wfs_checkpoint_layout_size(const wfs_checkpoint *checkpoint)
{
    return checkpoint->model->layout_size;
}

const char *wfs_checkpoint_omission(const wfs_checkpoint *checkpoint, size_t index)
{
    return index < checkpoint->model->omission_count ? checkpoint->model->omissions[index] : NULL;
}

char *wfs_checkpoint_json(wfs_checkpoint *checkpoint, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    WFS_LOCK(&checkpoint->lock);
    if (!wfs_checkpoint_is_mounted(checkpoint))
        wfs_describe_json(&json, checkpoint->place.candidate, checkpoint->model, NULL);
    else if (describe(checkpoint, WFS_DESCRIBE_META, &json, error) < 0)
        return NULL;
    char *taken = wfs_text_take(&json);
    return taken ? taken : wfs_fail_memory_null(error);
}

/* NULL if the daemon's path leads nowhere from here, or to something else. */
static wfs_model *model_from_source(wfs_checkpoint *checkpoint)
{
    WFS_AUTO(wfs_text) path = {0};
    WFS_AUTO(wfs_place) place = WFS_NO_PLACE;
    wfs_error ignored;
    if (describe(checkpoint, WFS_DESCRIBE_SOURCE, &path, &ignored) < 0 ||
        wfs_place_look_at_head(&place, path.data, &ignored) < 0 || !place.candidate ||
        place.candidate->version != checkpoint->model->version)
        return NULL;
    WFS_AUTOPTR(wfs_model) model = wfs_candidate_parse(place.candidate, &ignored);
    if (!model || model->item_count != checkpoint->model->item_count ||
        model->layout_size != checkpoint->model->layout_size)
        return NULL;
    return WFS_STEAL(model);
}

/* Through the descriptor, which stays with this version of the checkpoint. */
static wfs_model *model_from_tensor_files(wfs_checkpoint *checkpoint, wfs_error *error)
{
    WFS_AUTOPTR(wfs_model) model = model_from_mount(checkpoint, error);
    for (size_t i = 0; model && i < model->item_count; i++) {
        wfs_item *item = &model->items[i];
        WFS_AUTOFREE char *path =
            wfs_format("/proc/self/fd/%d/%s", checkpoint->place.fd, item->file);
        if (!path)
            return wfs_fail_memory_null(error);
        WFS_AUTOPTR(wfs_source) source = wfs_source_find(path, error);
        if (!source)
            return NULL;
        item->source = (uint32_t)i;
        if (!WFS_APPEND(model->sources, model->source_count, WFS_STEAL(source)))
            return wfs_fail_memory_null(error);
    }
    return WFS_STEAL(model);
}

const wfs_model *wfs_checkpoint_readable(wfs_checkpoint *checkpoint, wfs_error *error)
{
    if (!wfs_checkpoint_is_mounted(checkpoint))
        return checkpoint->model;
    WFS_LOCK(&checkpoint->lock);
    if (!checkpoint->readable)
        checkpoint->readable = model_from_source(checkpoint);
    if (!checkpoint->readable)
        checkpoint->readable = model_from_tensor_files(checkpoint, error);
    return checkpoint->readable;
}

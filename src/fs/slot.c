#include "fs/slot.h"

#include "core/clock.h"

bool wfs_slot_is_due(const wfs_slot *slot)
{
    return slot->failure && wfs_now() - slot->failed_at >= slot->mount->options->refresh;
}

static bool same_slot(const void *member, void *fresh)
{
    const wfs_slot *old = member;
    wfs_slot *new = fresh;
    if (!wfs_candidate_equal(old->candidate, new->candidate))
        return false;
    if (!wfs_slot_is_due(old))
        return true;
    new->logged = wfs_hash_string(0, old->failure->message);
    return false;
}

wfs_slot *wfs_slot_get(wfs_mount *mount, wfs_candidate *candidate)
{
    wfs_slot *fresh = malloc(sizeof(*fresh));
    if (!fresh)
        return NULL;
    *fresh = (wfs_slot){{.hash = candidate->version},
                        mount,
                        wfs_candidate_ref(candidate),
                        PTHREAD_MUTEX_INITIALIZER};
    wfs_slot *slot = wfs_set_intern(&mount->slots, &fresh->link, same_slot);
    if (slot != fresh) {
        wfs_candidate_unref(candidate);
        free(fresh);
    }
    return slot;
}

wfs_slot *wfs_slot_ref(wfs_slot *slot)
{
    wfs_set_ref(&slot->mount->slots, &slot->link);
    return slot;
}

void wfs_slot_unref(wfs_slot *slot)
{
    if (!slot || !wfs_set_unref(&slot->mount->slots, &slot->link, 1))
        return;
    wfs_candidate_unref(slot->candidate);
    wfs_model_unref(slot->model);
    free(slot->failure);
    free(slot);
}

static void parse(wfs_slot *slot)
{
    WFS_LOCK(&slot->lock);
    WFS_AUTOFREE wfs_error *failure =
        slot->model || slot->failure ? NULL : malloc(sizeof(*failure));
    if (!failure)
        return;
    wfs_model *model = wfs_candidate_parse(slot->candidate, failure);
    for (size_t i = 0; model && i < model->warning_count; i++)
        wfs_log("warning: %s", model->warnings[i]);
    slot->model = model;
    if (model)
        return;
    if (slot->logged != wfs_hash_string(0, failure->message))
        wfs_log("%s", failure->message);
    slot->failed_at = wfs_now();
    slot->failure = WFS_STEAL(failure);
}

int wfs_slot_model(wfs_slot *slot, const wfs_model **model, wfs_error *error)
{
    if (!slot->model && !slot->failure)
        parse(slot);
    *model = slot->model;
    if (*model)
        return 0;
    return slot->failure ? wfs_fail_with(error, slot->failure) : wfs_fail_memory(error);
}

#include "fs/slot.h"

#include <malloc.h>

#include "core/clock.h"
#include "core/errand.h"
#include "core/size.h"

/* Models are weighed in tensors, of about 300 bytes each. */
#define EMPTY_WEIGHT 16
/* A sweep is due when this much has been parsed since the last, and a quarter of what is kept. */
#define MIN_SWEEP_WEIGHT 16384
#define SWEEP_SHARE 4

static size_t weight_of(const wfs_model *model)
{
    return model ? model->item_count + EMPTY_WEIGHT : 0;
}

static bool is_sweep_due(const wfs_mount *mount)
{
    return mount->unswept_weight >= wfs_max(MIN_SWEEP_WEIGHT, mount->parsed_weight / SWEEP_SHARE);
}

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
    *fresh = (wfs_slot){.link.hash = candidate->version,
                        .mount = mount,
                        .candidate = wfs_candidate_ref(candidate),
                        .parsing = PTHREAD_MUTEX_INITIALIZER,
                        .lock = PTHREAD_MUTEX_INITIALIZER};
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
    slot->mount->parsed_weight -= weight_of(slot->model);
    wfs_model_unref(slot->model);
    free(slot->failure);
    free(slot);
}

wfs_model *wfs_slot_parsed(wfs_slot *slot)
{
    WFS_LOCK(&slot->lock);
    return slot->model ? wfs_model_ref(slot->model) : NULL;
}

static void keep_model(wfs_slot *slot, wfs_model *model)
{
    wfs_mount *mount = slot->mount;
    for (size_t i = 0; i < model->warning_count; i++)
        wfs_log("warning: %s", model->warnings[i]);
    WFS_LOCK(&slot->lock);
    slot->model = wfs_model_ref(model);
    mount->parsed_weight += weight_of(model);
    mount->unswept_weight += weight_of(model);
    if (is_sweep_due(mount))
        pthread_cond_broadcast(&mount->changed);
}

static wfs_model *parse(wfs_slot *slot)
{
    WFS_LOCK(&slot->parsing);
    wfs_model *model = wfs_slot_parsed(slot);
    WFS_AUTOFREE wfs_error *failure = model || slot->failure ? NULL : malloc(sizeof(*failure));
    if (!failure)
        return model;
    model = wfs_candidate_parse(slot->candidate, failure);
    if (model) {
        keep_model(slot, model);
        return model;
    }
    if (slot->logged != wfs_hash_string(0, failure->message))
        wfs_log("%s", failure->message);
    slot->failed_at = wfs_now();
    slot->failure = WFS_STEAL(failure);
    return NULL;
}

int wfs_slot_model(wfs_slot *slot, wfs_model **model, wfs_error *error)
{
    if ((*model = wfs_slot_parsed(slot)) || (*model = parse(slot)))
        return 0;
    return slot->failure ? wfs_fail_with(error, slot->failure) : wfs_fail_memory(error);
}

const wfs_reader *wfs_slot_sniff(wfs_slot *slot)
{
    const wfs_candidate *candidate = slot->candidate;
    WFS_AUTOPTR(wfs_source) source =
        slot->reader ? NULL : wfs_dirent_source(candidate->directory, candidate->files, NULL);
    wfs_head head;
    if (source && wfs_head_read(source, &head, NULL) == 0)
        slot->reader = wfs_reader_for(&head);
    return slot->reader;
}

/* An errand has a reference to its slot. */
static void end_errand(wfs_slot *slot)
{
    slot->is_on_errand = false;
    wfs_slot_unref(slot);
}

static void sniff_errand(void *slot)
{
    wfs_slot_sniff(slot);
    end_errand(slot);
}

static void parse_errand(void *slot)
{
    wfs_model_unref(parse(slot));
    end_errand(slot);
}

static bool try_errand(wfs_slot *slot, void (*run)(void *), double *patience)
{
    if (atomic_exchange(&slot->is_on_errand, true))
        return false;
    if (wfs_errands_run((void *[]){wfs_slot_ref(slot)}, 1, run, *patience))
        return true;
    *patience = WFS_PATIENCE * WFS_ERRAND_IMPATIENCE;
    return false;
}

bool wfs_slot_try_sniff(wfs_slot *slot, double *patience)
{
    return slot->reader || try_errand(slot, sniff_errand, patience);
}

bool wfs_slot_try_parse(wfs_slot *slot, double *patience)
{
    WFS_AUTOPTR(wfs_model) model = wfs_slot_parsed(slot);
    return model || slot->failure || try_errand(slot, parse_errand, patience);
}

/* The caller has a reference to MODEL too. An open file has one, and keeps its version. */
static void drop_unless_used(wfs_slot *slot, wfs_model *model)
{
    WFS_LOCK(&slot->lock);
    if (model->refs > 2)
        return;
    slot->mount->parsed_weight -= weight_of(model);
    wfs_model_unref(WFS_STEAL(slot->model));
}

static void sweep_errand(void *slot)
{
    wfs_model *model = wfs_slot_parsed(slot);
    if (model && wfs_model_check_paths(model, NULL) < 0)
        drop_unless_used(slot, model);
    wfs_model_unref(model);
    end_errand(slot);
}

static bool claim_for_sweep(void *member)
{
    wfs_slot *slot = member;
    WFS_LOCK(&slot->lock);
    return slot->model && !atomic_exchange(&slot->is_on_errand, true);
}

void wfs_slots_sweep(wfs_mount *mount)
{
    if (!is_sweep_due(mount))
        return;
    mount->unswept_weight = 0;
    size_t count;
    WFS_AUTOFREE void **slots = wfs_set_select(&mount->slots, claim_for_sweep, &count);
    wfs_errands_run(slots, count, sweep_errand, WFS_PATIENCE);
    malloc_trim(0);
}

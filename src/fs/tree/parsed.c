#include "fs/tree/parsed.h"

#include <malloc.h>

#include "base/clock.h"
#include "base/size.h"
#include "os/background_call.h"

/* Manifests are weighed in tensors, of about 300 bytes each. */
#define EMPTY_WEIGHT 16
/* A sweep is due when this much has been parsed since the last, and a quarter of what is kept. */
#define MIN_SWEEP_WEIGHT 16384
#define SWEEP_SHARE 4

static size_t weight_of(const wfs_manifest *manifest)
{
    return manifest ? manifest->tensor_count + EMPTY_WEIGHT : 0;
}

static bool is_sweep_due(const wfs_mount *mount)
{
    return mount->unswept_weight >= wfs_max(MIN_SWEEP_WEIGHT, mount->parsed_weight / SWEEP_SHARE);
}

bool wfs_parsed_is_due(const wfs_parsed *parsed)
{
    return parsed->failure && wfs_now() - parsed->failed_at >= parsed->mount->options->refresh;
}

static bool same_version(const void *member, void *fresh)
{
    const wfs_parsed *old = member;
    wfs_parsed *new = fresh;
    if (!wfs_fileset_equal(old->fileset, new->fileset))
        return false;
    if (!wfs_parsed_is_due(old))
        return true;
    new->logged = wfs_hash_string(0, old->failure->message);
    return false;
}

wfs_parsed *wfs_parsed_get(wfs_mount *mount, wfs_fileset *fileset)
{
    wfs_parsed *fresh = malloc(sizeof(*fresh));
    if (!fresh)
        return NULL;
    *fresh = (wfs_parsed){.link.hash = fileset->version,
                          .mount = mount,
                          .fileset = wfs_fileset_ref(fileset),
                          .parsing = PTHREAD_MUTEX_INITIALIZER,
                          .lock = PTHREAD_MUTEX_INITIALIZER};
    wfs_parsed *parsed = wfs_set_intern(&mount->parsed, &fresh->link, same_version);
    if (parsed != fresh) {
        wfs_fileset_unref(fileset);
        free(fresh);
    }
    return parsed;
}

wfs_parsed *wfs_parsed_ref(wfs_parsed *parsed)
{
    wfs_set_ref(&parsed->mount->parsed, &parsed->link);
    return parsed;
}

void wfs_parsed_unref(wfs_parsed *parsed)
{
    if (!parsed || !wfs_set_unref(&parsed->mount->parsed, &parsed->link, 1))
        return;
    wfs_fileset_unref(parsed->fileset);
    parsed->mount->parsed_weight -= weight_of(parsed->manifest);
    wfs_manifest_unref(parsed->manifest);
    free(parsed->failure);
    free(parsed);
}

wfs_manifest *wfs_parsed_peek(wfs_parsed *parsed)
{
    WFS_LOCK(&parsed->lock);
    return parsed->manifest ? wfs_manifest_ref(parsed->manifest) : NULL;
}

static void keep_manifest(wfs_parsed *parsed, wfs_manifest *manifest)
{
    wfs_mount *mount = parsed->mount;
    for (size_t i = 0; i < manifest->warning_count; i++)
        wfs_log("warning: %s", manifest->warnings[i]);
    WFS_LOCK(&parsed->lock);
    parsed->manifest = wfs_manifest_ref(manifest);
    mount->parsed_weight += weight_of(manifest);
    mount->unswept_weight += weight_of(manifest);
    if (is_sweep_due(mount))
        pthread_cond_broadcast(&mount->changed);
}

static wfs_manifest *parse(wfs_parsed *parsed)
{
    WFS_LOCK(&parsed->parsing);
    wfs_manifest *manifest = wfs_parsed_peek(parsed);
    WFS_AUTOFREE wfs_error *failure = manifest || parsed->failure ? NULL : malloc(sizeof(*failure));
    if (!failure)
        return manifest;
    manifest = wfs_fileset_parse(parsed->fileset, failure);
    if (manifest) {
        keep_manifest(parsed, manifest);
        return manifest;
    }
    if (parsed->logged != wfs_hash_string(0, failure->message))
        wfs_log("%s", failure->message);
    parsed->failed_at = wfs_now();
    parsed->failure = WFS_STEAL(failure);
    return NULL;
}

int wfs_parsed_manifest(wfs_parsed *parsed, wfs_manifest **manifest, wfs_error *error)
{
    if ((*manifest = wfs_parsed_peek(parsed)) || (*manifest = parse(parsed)))
        return 0;
    return parsed->failure ? wfs_fail_with(error, parsed->failure) : wfs_fail_memory(error);
}

const wfs_reader *wfs_parsed_sniff(wfs_parsed *parsed)
{
    const wfs_fileset *fileset = parsed->fileset;
    WFS_AUTOPTR(wfs_source) source =
        parsed->reader ? NULL : wfs_dirent_source(fileset->directory, fileset->files, NULL);
    wfs_head head;
    if (source && wfs_head_read(source, &head, NULL) == 0)
        parsed->reader = wfs_reader_for(&head);
    return parsed->reader;
}

/* A background call has a reference to its wfs_parsed. */
static void end_call(wfs_parsed *parsed)
{
    parsed->is_in_background = false;
    wfs_parsed_unref(parsed);
}

static void sniff_call(void *parsed)
{
    wfs_parsed_sniff(parsed);
    end_call(parsed);
}

static void parse_call(void *parsed)
{
    wfs_manifest_unref(parse(parsed));
    end_call(parsed);
}

static bool try_call(wfs_parsed *parsed, void (*run)(void *), double *patience)
{
    if (atomic_exchange(&parsed->is_in_background, true))
        return false;
    if (wfs_background_calls_run((void *[]){wfs_parsed_ref(parsed)}, 1, run, *patience))
        return true;
    *patience = WFS_PATIENCE * WFS_BACKGROUND_CALL_IMPATIENCE;
    return false;
}

bool wfs_parsed_try_sniff(wfs_parsed *parsed, double *patience)
{
    return parsed->reader || try_call(parsed, sniff_call, patience);
}

bool wfs_parsed_try_parse(wfs_parsed *parsed, double *patience)
{
    WFS_AUTOPTR(wfs_manifest) manifest = wfs_parsed_peek(parsed);
    return manifest || parsed->failure || try_call(parsed, parse_call, patience);
}

/* The caller has a reference to MANIFEST too. An open file has one, and keeps its version. */
static void drop_unless_used(wfs_parsed *parsed, wfs_manifest *manifest)
{
    WFS_LOCK(&parsed->lock);
    if (manifest->refs > 2)
        return;
    parsed->mount->parsed_weight -= weight_of(manifest);
    wfs_manifest_unref(WFS_STEAL(parsed->manifest));
}

static void sweep_call(void *parsed)
{
    wfs_manifest *manifest = wfs_parsed_peek(parsed);
    if (manifest && wfs_manifest_check_paths(manifest, NULL) < 0)
        drop_unless_used(parsed, manifest);
    wfs_manifest_unref(manifest);
    end_call(parsed);
}

typedef struct sweep {
    void **members;
    size_t count;
} sweep;

/* The set's lock is held. */
static void claim_for_sweep(void *member, void *context)
{
    wfs_parsed *parsed = member;
    sweep *s = context;
    WFS_LOCK(&parsed->lock);
    if (!parsed->manifest || !wfs_grow(&s->members, s->count, sizeof(void *)) ||
        atomic_exchange(&parsed->is_in_background, true))
        return;
    parsed->link.refs++;
    s->members[s->count++] = parsed;
}

void wfs_parsed_sweep(wfs_mount *mount)
{
    if (!is_sweep_due(mount))
        return;
    mount->unswept_weight = 0;
    sweep s = {0};
    pthread_mutex_lock(&mount->parsed.lock);
    wfs_set_each(&mount->parsed, claim_for_sweep, &s);
    pthread_mutex_unlock(&mount->parsed.lock);
    wfs_background_calls_run(s.members, s.count, sweep_call, WFS_PATIENCE);
    free(s.members);
    malloc_trim(0);
}

#include "discover/probe.h"

#include <string.h>

#include "base/clock.h"
#include "base/path.h"
#include "base/size.h"
#include "decode/packed/difference.h"
#include "discover/ollama.h"
#include "format/files/file_name.h"
#include "os/background_call.h"
#include "os/parallel.h"
#include "source/interrupt.h"

/* A late answer is used for a second, and for this many times as long as it took. It has to outlast
 * the looks at the other files of its checkpoint, or a slow one would never be whole. */
#define ANSWER_LIFE 4
/* Looks at a remote store at once. Each may be a request. */
#define REMOTE_LOOKS 32

/* Immutable once `is_done` is set. */
struct wfs_probe {
    wfs_refs refs;
    atomic_bool is_done;
    double expires;
    const char *directory;
    wfs_scope scope;
    wfs_dirent file;
    wfs_content_sample *sample; /* NULL for a look */
    wfs_companion_lister *list_members;
    char strings[];
};

static size_t size_of(const char *string)
{
    return string ? strlen(string) + 1 : 0;
}

static const char *keep(char **room, const char *string)
{
    const char *copy = string ? memcpy(*room, string, size_of(string)) : NULL;
    *room += size_of(string);
    return copy;
}

/* A scope with a trail has no prober, so that outlasts the probe's run. */
static wfs_probe *probe_new(const char *directory, const wfs_dirent *file, const wfs_scope *scope)
{
    wfs_probe *probe =
        malloc(sizeof(*probe) + size_of(directory) + size_of(file->name) + size_of(scope->shared) +
               size_of(scope->top) + size_of(scope->folder));
    if (!probe)
        return NULL;
    *probe = (wfs_probe){.refs = 1,
                         .scope = {.store = wfs_store_ref(scope->store),
                                   .fence = scope->fence,
                                   .trail = scope->trail},
                         .file = *file};
    char *room = probe->strings;
    probe->directory = keep(&room, directory);
    probe->file.name = keep(&room, file->name);
    probe->scope.shared = keep(&room, scope->shared);
    probe->scope.top = keep(&room, scope->top);
    probe->scope.folder = keep(&room, scope->folder);
    return probe;
}

static wfs_probe *probe_ref(wfs_probe *probe)
{
    wfs_refs_take(&probe->refs);
    return probe;
}

void wfs_probe_unref(wfs_probe *probe)
{
    if (!probe || !wfs_refs_drop(&probe->refs))
        return;
    if (probe->sample)
        wfs_index_clear(&probe->sample->index);
    wfs_store_unref(probe->scope.store);
    free(probe->sample);
    free(probe);
}

/* Whether the subdirectory that the file lies in shows nothing else under tensors/. */
static bool is_alone(const wfs_probe *probe, const char *path)
{
    WFS_AUTOFREE char *directory = wfs_path_parent(path);
    WFS_AUTO(wfs_text) names = {0};
    if (!directory || wfs_store_list(probe->scope.store, directory, &names, NULL) < 0)
        return false;
    for (const char *name = names.data; name < names.data + names.length;
         name += strlen(name) + 1) {
        if (strcmp(name, WFS_DISTRIBUTED_HEAD) == 0 ||
            wfs_table_key(&probe->sample->index.by_shard, name, strlen(name)))
            continue;
        WFS_AUTOFREE char *beside =
            wfs_format("%.*s/%s", (int)strcspn(probe->file.name, "/"), probe->file.name, name);
        if (!beside || wfs_is_candidate(name) ||
            S_ISDIR(wfs_dirent_look(probe->directory, beside, &probe->scope, NULL).mode))
            return false;
    }
    return true;
}

static int read_content(const wfs_probe *probe, wfs_source *source, wfs_error *error)
{
    wfs_content_sample *sample = probe->sample;
    const char *name = probe->file.name;
    char ignored[NAME_MAX + 1];
    if (wfs_index_name(name, ignored))
        return wfs_index_read(&sample->index, source, NULL, NULL, error);
    if (strcmp(name, WFS_BASE_FILE) == 0)
        return probe->list_members(source, &probe->scope, &sample->index, error);
    if (wfs_is_manifest(probe->directory, name))
        return wfs_ollama_read(&sample->index, source, error);
    WFS_TRY(wfs_head_read(source, &sample->head, error));
    sample->reader = wfs_reader_of(wfs_source_path(source), &sample->head);
    if (sample->reader == &wfs_derived_reader)
        WFS_TRY(probe->list_members(source, &probe->scope, &sample->index, error));
    else if (sample->reader && sample->reader->list_companions)
        WFS_TRY(sample->reader->list_companions(source, &probe->scope, &sample->index, error));
    sample->is_alone = sample->reader == &wfs_distributed_reader && strchr(name, '/') &&
                       is_alone(probe, wfs_source_path(source));
    return 0;
}

static void take_sample(const wfs_probe *probe)
{
    wfs_error *problem = &probe->sample->problem;
    WFS_AUTOPTR(wfs_source) source = wfs_dirent_source(probe->directory, &probe->file, problem);
    char ignored[NAME_MAX + 1];
    if (source && read_content(probe, source, problem) == 0)
        problem->code = 0;
    else if (wfs_index_name(probe->file.name, ignored))
        wfs_index_clear(&probe->sample->index); /* half of an index claims no shard */
}

static void run(void *item)
{
    WFS_AUTOPTR(wfs_probe) probe = item;
    double started = wfs_now();
    if (probe->sample)
        take_sample(probe);
    else
        probe->file = wfs_dirent_look(probe->directory, probe->file.name, &probe->scope, NULL);
    probe->expires = wfs_now() + 1 + ANSWER_LIFE * (wfs_now() - started);
    probe->is_done = true;
}

void wfs_prober_begin(wfs_prober *prober)
{
    size_t count = prober->count;
    prober->count = 0;
    prober->patience = WFS_PATIENCE;
    for (size_t i = 0; i < count; i++) {
        wfs_probe *probe = prober->overdue[i];
        if (probe->is_done && wfs_now() > probe->expires)
            wfs_probe_unref(probe);
        else
            prober->overdue[prober->count++] = probe;
    }
}

void wfs_prober_clear(wfs_prober *prober)
{
    for (size_t i = 0; i < prober->count; i++)
        wfs_probe_unref(prober->overdue[i]);
    free(prober->overdue);
    *prober = (wfs_prober){0};
}

static const char *name_of(const wfs_probe *probe)
{
    return probe->directory + strlen(probe->directory) + 1;
}

/* A new reference, or NULL. A sample counts only for the version that it is of. */
static wfs_probe *find_overdue(const wfs_prober *prober, const char *directory,
                               const wfs_dirent *file, bool sample)
{
    for (size_t i = 0; prober && i < prober->count; i++) {
        wfs_probe *probe = prober->overdue[i];
        if (strcmp(name_of(probe), file->name) == 0 && strcmp(probe->directory, directory) == 0 &&
            (probe->sample ? sample && wfs_dirent_equal(&probe->file, file) : !sample))
            return probe_ref(probe);
    }
    return NULL;
}

/* The caller keeps its own reference to each of PROBES. */
static void start(wfs_prober *prober, wfs_probe *const *probes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        probe_ref(probes[i]);
    if (wfs_background_calls_run((void *const *)probes, count, run, prober->patience))
        return;
    prober->patience = WFS_PATIENCE * WFS_BACKGROUND_CALL_IMPATIENCE;
    for (size_t i = 0; i < count; i++)
        if (!probes[i]->is_done && wfs_grow(&prober->overdue, prober->count, sizeof(wfs_probe *)))
            prober->overdue[prober->count++] = probe_ref(probes[i]);
}

typedef struct looking {
    const char *directory;
    wfs_dirent *entries;
    const wfs_scope *scope;
    atomic_bool is_stopped;
} looking;

static int look_at_entry(void *context, uint64_t number, void *scratch, wfs_error *error)
{
    looking *self = context;
    WFS_INTERRUPTIBLE(wfs_is_flag_set, &self->is_stopped);
    wfs_dirent *entry = &self->entries[number];
    *entry = wfs_dirent_look(self->directory, entry->name, self->scope, NULL);
    return 0;
}

static bool pass_on_interrupt(void *context)
{
    looking *self = context;
    self->is_stopped = wfs_is_interrupted();
    return self->is_stopped;
}

static int look_in_parallel(const char *directory, wfs_dirent *entries, size_t count,
                            const wfs_scope *scope, wfs_error *error)
{
    looking self = {directory, entries, scope};
    wfs_loop loop = {.step = look_at_entry,
                     .context = &self,
                     .count = count,
                     .threads = REMOTE_LOOKS,
                     .watch = pass_on_interrupt,
                     .period = WFS_INTERRUPT_PERIOD};
    uint64_t started;
    WFS_TRY(wfs_loop_run(&loop, &started, error));
    for (; started < count; started++)
        entries[started] =
            (wfs_dirent){.name = entries[started].name, .store = scope->store, .error = ECANCELED};
    return 0;
}

int wfs_probe_entries(const char *directory, wfs_dirent *entries, size_t count,
                      const wfs_scope *scope, wfs_error *error)
{
    if (!scope->prober && scope->store && count > 1)
        return look_in_parallel(directory, entries, count, scope, error);
    if (!scope->prober) {
        for (size_t i = 0; i < count; i++)
            entries[i] = wfs_dirent_look(directory, entries[i].name, scope, NULL);
        return 0;
    }
    WFS_AUTOFREE wfs_probe **probes = calloc(2 * count + 1, sizeof(wfs_probe *));
    if (!probes)
        return wfs_fail_memory(error);
    wfs_probe **fresh = probes + count;
    size_t fresh_count = 0;
    for (size_t i = 0; i < count; i++)
        if (!(probes[i] = find_overdue(scope->prober, directory, &entries[i], false)) &&
            (probes[i] = probe_new(directory, &entries[i], scope)))
            fresh[fresh_count++] = probes[i];
    start(scope->prober, fresh, fresh_count);
    for (size_t i = 0; i < count; i++) {
        const char *name = entries[i].name;
        entries[i] = probes[i] && probes[i]->is_done
                         ? probes[i]->file
                         : (wfs_dirent){.error = probes[i] ? WFS_PENDING : ENOMEM};
        entries[i].name = name;
        entries[i].store = scope->store;
        wfs_probe_unref(probes[i]);
    }
    return 0;
}

wfs_probe *wfs_probe_content(const char *directory, const wfs_dirent *file, const wfs_scope *scope,
                             wfs_companion_lister *list_members)
{
    WFS_AUTOPTR(wfs_probe) probe = find_overdue(scope->prober, directory, file, true);
    if (probe)
        return WFS_STEAL(probe);
    probe = probe_new(directory, file, scope);
    if (!probe || !(probe->sample = calloc(1, sizeof(*probe->sample))))
        return NULL;
    probe->list_members = list_members;
    if (scope->prober)
        start(scope->prober, &probe, 1);
    else
        run(probe_ref(probe));
    return WFS_STEAL(probe);
}

const wfs_content_sample *wfs_probe_sample(const wfs_probe *probe)
{
    static const wfs_content_sample pending = {.problem = {WFS_PENDING, "it does not answer"}};
    return probe->is_done ? probe->sample : &pending;
}

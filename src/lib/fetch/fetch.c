/* Every blob is fetched before any is linked, and the Hub's revision is set last, so a fetch that
 * is cut short changes nothing that another program would find. */
#include <weightfs/fetch.h>

#include <string.h>

#include "base/clock.h"
#include "base/path.h"
#include "lib/checkpoint.h"
#include "lib/fetch/choice.h"
#include "os/parallel.h"
#include "source/interrupt.h"
#include "source/stores/fetched/blob.h"
#include "source/stores/remote_store.h"

/* Each hashes and writes one file. The cache's fetchers make the requests. */
#define THREADS 16
/* Seconds. */
#define REPORT_PERIOD 0.05
/* Of the name of a snapshot that has no commit. */
#define SNAPSHOT_DIGITS 16

typedef struct fetching {
    wfs_choice choice;
    wfs_remote_entry *entries; /* the chosen files, each once, in the order of their names */
    size_t count;
    wfs_progress progress;
    void *context;
    pthread_t caller;
    double reported; /* the caller's alone */
    uint64_t total;
    _Atomic uint64_t done;
    atomic_bool is_stopped; /* by the caller, or by a failure */
} fetching;

static void fetching_clear(fetching *self)
{
    free(self->entries);
    wfs_choice_clear(&self->choice);
    wfs_store_unref(self->choice.store);
}

/* On the caller's thread, it also reports. */
static bool is_stopped(void *context)
{
    fetching *self = context;
    if (!self->progress || self->is_stopped || !pthread_equal(pthread_self(), self->caller) ||
        wfs_now() - self->reported < REPORT_PERIOD)
        return self->is_stopped;
    self->reported = wfs_now();
    if (self->progress(self->context, self->done, self->total))
        self->is_stopped = true;
    return self->is_stopped;
}

/* A file that is stopped by another's failure does not fail, so that the error is the other's. */
static int fetch_blob(void *context, uint64_t number, void *scratch, wfs_error *error)
{
    fetching *self = context;
    WFS_INTERRUPTIBLE(is_stopped, self);
    int result = wfs_blob_fetch(&self->entries[number], &self->done, error);
    if (result < 0)
        self->is_stopped = true;
    return result == -ECANCELED ? 0 : result;
}

static int compare_files(const void *a, const void *b)
{
    return strcmp(((const wfs_chosen_file *)a)->path, ((const wfs_chosen_file *)b)->path);
}

static int list_entries(fetching *self, wfs_error *error)
{
    wfs_chosen_file *files = self->choice.files;
    if (files)
        qsort(files, self->choice.count, sizeof(*files), compare_files);
    for (size_t i = 0; files && i < self->choice.count; i++) {
        if (i > 0 && compare_files(&files[i - 1], &files[i]) == 0)
            continue;
        wfs_remote_entry entry;
        WFS_TRY(wfs_remote_store_entry(self->choice.store, files[i].path, &files[i].stamp, &entry,
                                       error));
        if (!WFS_APPEND(self->entries, self->count, entry))
            return wfs_fail_memory(error);
        self->total += entry.file.size;
    }
    return 0;
}

static int fetch_blobs(fetching *self, wfs_error *error)
{
    WFS_TRY(list_entries(self, error));
    wfs_loop loop = {.step = fetch_blob,
                     .context = self,
                     .count = self->count,
                     .threads = THREADS,
                     .watch = is_stopped,
                     .period = REPORT_PERIOD};
    return wfs_loop_run(&loop, NULL, error);
}

/* Without a commit, the files' names and versions name the snapshot, so that it holds no mix. */
static char *snapshot_path(const fetching *self, const wfs_folder *folder)
{
    if (folder->commit)
        return wfs_format("%s/snapshots/%s", folder->path, folder->commit);
    WFS_AUTO(wfs_text) versions = {0};
    wfs_text_puts(&versions, self->choice.directory);
    for (size_t i = 0; i < self->count; i++)
        wfs_text_printf(&versions, "\n%s", self->entries[i].identity.text);
    if (versions.failed)
        return NULL;
    wfs_digest digest = wfs_digest_of(versions.data, versions.length);
    return wfs_format("%s/snapshots/%.*s", folder->path, SNAPSHOT_DIGITS, digest.text);
}

static int make_snapshot(const fetching *self, const wfs_site *site, char **directory,
                         wfs_error *error)
{
    const wfs_folder *folder = &site->folder;
    const wfs_choice *choice = &self->choice;
    WFS_AUTOFREE char *snapshot = snapshot_path(self, folder);
    if (!snapshot)
        return wfs_fail_memory(error);
    for (const wfs_remote_entry *at = self->entries; at < self->entries + self->count; at++) {
        WFS_AUTOFREE char *blob = wfs_folder_blob(folder, &at->file, &at->identity);
        if (!blob)
            return wfs_fail_memory(error);
        WFS_TRY(wfs_folder_link(folder, snapshot, at->below, blob, at->file.size, error));
    }
    /* A snapshot without weights must not take the place of one that works offline. */
    if (choice->count)
        WFS_TRY(wfs_folder_set_ref(folder, !choice->wants_weights, error));
    *directory = wfs_format("%s%s/", snapshot, choice->directory + strlen(site->root));
    if (!*directory)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_folder_make_room(folder, *directory, error));
    *strrchr(*directory, '/') = '\0';
    return 0;
}

static int fetch_files(fetching *self, const char *path, char **directory, wfs_error *error)
{
    const wfs_site *site = wfs_remote_store_site(self->choice.store);
    if (!site->folder.path)
        return wfs_fail(error, ENOENT, "%s: there is nowhere to put it; set XDG_CACHE_HOME", path);
    int result = wfs_choose_files(&self->choice, path, error);
    if (result == 0 && !self->is_stopped)
        WFS_TRY(fetch_blobs(self, error));
    if (self->is_stopped)
        return wfs_fail_interrupted(error, path);
    WFS_TRY(result);
    return make_snapshot(self, site, directory, error);
}

/* Offline, PATH lies in a snapshot that only huggingface_hub has seen, and that is all there is. */
static int use_snapshot(const char *path, bool wants_weights, char **directory, wfs_error *error)
{
    struct stat status;
    bool is_directory = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    *directory = is_directory ? strdup(path) : wfs_path_parent(path);
    WFS_AUTOFREE char *index = wfs_path_join(path, "model_index.json");
    if (!*directory || !index)
        return wfs_fail_memory(error);
    if (is_directory && (!wants_weights || access(index, F_OK) == 0))
        return 0;
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = wfs_checkpoint_open(NULL, path, error);
    return checkpoint ? 0 : wfs_fail_with(error, error);
}

int wfs_fetch(const char *url, unsigned flags, wfs_progress progress, void *context,
              char **directory, char **pinned, wfs_error *error)
{
    wfs_error ignored;
    error = error ? error : &ignored;
    if (flags & ~WFS_FETCH_SMALL_FILES)
        return wfs_fail(error, EINVAL, "wfs_fetch has no flags %#x", flags);
    if (!wfs_is_url(url))
        return wfs_fail(error, EINVAL,
                        "only a URL can be fetched: hf://ORG/NAME, s3://BUCKET/PREFIX or https://");
    WFS_AUTO(fetching) self = {
        .choice = {.wants_weights = !(flags & WFS_FETCH_SMALL_FILES), .wants_small_files = true},
        .progress = progress,
        .context = context,
        .caller = pthread_self()};
    WFS_INTERRUPTIBLE(is_stopped, &self);
    WFS_AUTOFREE char *path = NULL;
    WFS_AUTOFREE char *local = NULL;
    WFS_TRY(wfs_location_store(url, &self.choice.store, &path, error));
    wfs_store *store = self.choice.store;
    if (store)
        WFS_TRY(fetch_files(&self, path, &local, error));
    else
        WFS_TRY(use_snapshot(path, self.choice.wants_weights, &local, error));
    bool has_commit = !store || wfs_remote_store_site(store)->folder.commit;
    if (pinned && !(*pinned = strdup(has_commit ? path : url)))
        return wfs_fail_memory(error);
    *directory = WFS_STEAL(local);
    return 0;
}

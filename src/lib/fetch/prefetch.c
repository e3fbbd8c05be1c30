/* From the names of models, and a program's arguments, to the local files that it is going to read.
 */
#include "lib/fetch/prefetch.h"

#include <dirent.h>
#include <string.h>
#include <strings.h>

#include "base/path.h"
#include "discover/hub.h"
#include "format/files/file_name.h"
#include "lib/checkpoint.h"
#include "lib/fetch/warming.h"
#include "source/http/environment.h"
#include "source/stores/remote_store.h"

/* An argument with more entries is a dataset, and looking at them all would slow the program. */
#define MAX_ENTRIES 4096

WFS_DEFINE_AUTOPTR(DIR, closedir)

typedef struct prefetching {
    wfs_prefetch_report report;
    wfs_chosen_file *files; /* each once */
    size_t count;
    wfs_text models;
    wfs_pool pool;
} prefetching;

static void prefetching_clear(prefetching *self)
{
    free(self->files);
    wfs_text_clear(&self->models);
    wfs_pool_clear(&self->pool);
}

static int add_file(prefetching *self, const char *path, const wfs_stamp *stamp, wfs_error *error)
{
    for (size_t i = 0; i < self->count; i++)
        if (wfs_stamp_equal(&self->files[i].stamp, stamp))
            return 0;
    wfs_chosen_file file = {wfs_pool_string(&self->pool, path), *stamp};
    return file.path && WFS_APPEND(self->files, self->count, file) ? 0 : wfs_fail_memory(error);
}

/* Copies go to the files behind a mount, so those are the ones to read. -ENOTTY if PATH is no
 * checkpoint in a mount, or they are out of reach. DONE is the last one that was added. */
static int add_mounted(prefetching *self, const char *path, char **done, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    if (wfs_location_in_mount(&location, path, error) < 0 || !wfs_location_is_checkpoint(&location))
        return -ENOTTY;
    if (*done && strcmp(*done, location.path) == 0)
        return 0;
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = wfs_checkpoint_at(NULL, &location, error);
    const wfs_manifest *manifest = checkpoint ? wfs_checkpoint_readable(checkpoint, error) : NULL;
    if (!manifest || !checkpoint->reads_source)
        return -ENOTTY;
    for (size_t i = 0; i < manifest->source_count; i++)
        WFS_TRY(add_file(self, wfs_source_path(manifest->sources[i]),
                         wfs_source_stamp(manifest->sources[i]), error));
    *done = wfs_pool_string(&self->pool, checkpoint->location.path);
    return 0;
}

static bool is_numpy(const char *path)
{
    const char *extension = wfs_checkpoint_extension(wfs_path_name(path));
    return extension && strncasecmp(extension, ".np", strlen(".np")) == 0;
}

/* Unless PATH IS_MODEL for certain, nothing below it is searched, and NumPy's files are data. */
static int add_path(prefetching *self, const char *path, bool is_model, wfs_error *error)
{
    char *done = NULL;
    struct stat status;
    bool is_directory = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    /* A link to a file keeps its name, which in the Hub's cache its target does not have. */
    WFS_AUTOFREE char *real = is_directory ? realpath(path, NULL) : strdup(path);
    if (!real)
        return wfs_fail(error, errno, "%s: %m", path);
    WFS_AUTO(wfs_choice) choice = {
        .wants_weights = true, .stays_at_top = !is_model, .skips_components = true};
    wfs_error problem;
    /* Under a mount's tensors/, a checkpoint is a directory without such files. */
    if (wfs_choose_files(&choice, real, &problem) < 0)
        return add_mounted(self, real, &done, error) == 0 ? 0 : wfs_fail_with(error, &problem);
    for (const wfs_chosen_file *file = choice.files; file < choice.files + choice.count; file++) {
        if (!is_model && is_numpy(file->path))
            continue;
        int result = add_mounted(self, file->path, &done, error);
        if (result == -ENOTTY)
            result = add_file(self, file->path, &file->stamp, error);
        WFS_TRY(result);
    }
    return 0;
}

/* NAME is what the report calls it. */
static int add_named(prefetching *self, const char *name, const char *path, bool is_model,
                     wfs_error *error)
{
    size_t before = self->count;
    WFS_TRY(add_path(self, path, is_model, error));
    if (self->count > before)
        wfs_text_printf(&self->models, "%s%s", self->models.length ? ", " : "", name);
    self->report.state.models = self->models.data ? self->models.data : "";
    return 0;
}

static int stops_fetching(void *report, uint64_t done, uint64_t total)
{
    return wfs_prefetch_stops(report);
}

/* Only the Hub's library would find the fetched files, and wait for those that are on their way. */
int wfs_prefetch_check(const char *model, wfs_error *error)
{
    if (wfs_is_url(model) && strncasecmp(model, "hf://", strlen("hf://")) != 0)
        return wfs_fail(error, EINVAL,
                        "of URLs, only hf:// can be fetched while a program starts; run "
                        "`weightfsctl fetch` first, and name the directory that it prints");
    return 0;
}

static int add_model(prefetching *self, const char *model, wfs_error *error)
{
    WFS_TRY(wfs_prefetch_check(model, error));
    WFS_AUTOFREE char *local = NULL;
    if (wfs_is_url(model)) {
        WFS_TRY(wfs_fetch(model, 0, stops_fetching, &self->report, &local, NULL, error));
        /* For a file, that is its directory, which may hold other checkpoints too. */
        WFS_AUTOFREE char *file = wfs_path_join(local, wfs_path_name(model));
        if (!file)
            return wfs_fail_memory(error);
        bool is_file = wfs_is_candidate(wfs_path_name(model)) && access(file, F_OK) == 0;
        return add_named(self, model, is_file ? file : local, true, error);
    }
    local = wfs_hub_find(model);
    return add_named(self, model, local ? local : model, true, error);
}

/* By names alone, since most arguments are something else. */
static bool may_be_model(const char *path)
{
    WFS_AUTOPTR(DIR) directory = opendir(path);
    if (!directory)
        return wfs_is_candidate(wfs_path_name(path));
    bool has_weights = false;
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        if (++count > MAX_ENTRIES)
            return false;
        has_weights |= wfs_is_candidate(entry->d_name) ||
                       strcmp(entry->d_name, "modules.json") == 0 ||
                       strcmp(entry->d_name, "model_index.json") == 0;
    }
    return has_weights;
}

/* The first LENGTH bytes of TEXT may well be no model, so nothing here fails. */
static void add_word(prefetching *self, const char *text, size_t length)
{
    WFS_AUTOFREE char *word = length < PATH_MAX ? strndup(text, length) : NULL;
    if (!word || wfs_is_url(word))
        return;
    WFS_AUTOFREE char *cached = wfs_hub_find(word);
    const char *path = cached ? cached : word;
    /* A repository that was fetched by commit has no main revision, and stands for its only one. */
    bool is_repository = cached && !strstr(cached, "/snapshots/");
    wfs_error ignored;
    if (is_repository || may_be_model(path))
        add_named(self, word, path, is_repository, &ignored);
}

/* MODEL, --name=MODEL, or name=MODEL,other=value. */
static void add_argument(prefetching *self, const char *argument)
{
    add_word(self, argument, strlen(argument));
    for (const char *value = argument; (value = strchr(value, '=')) && *++value;) {
        add_word(self, value, strlen(value));
        if (strchr(value, ','))
            add_word(self, value, strcspn(value, ","));
    }
}

int wfs_prefetch_each(const char *const *models, const char *const *arguments,
                      wfs_prefetch_progress progress, void (*then)(void *context, const char *file),
                      void *context, wfs_error *error)
{
    if (wfs_getenv_flag(WFS_NO_PREFETCH_VARIABLE))
        return 0;
    WFS_AUTO(prefetching) self = {{{.models = ""}, progress, context}};
    wfs_error first = {0};
    wfs_error problem;
    for (; models && *models && !self.report.is_stopped; models++)
        if (add_model(&self, *models, &problem) < 0 && !first.code)
            first = problem;
    for (; arguments && *arguments && !self.report.is_stopped; arguments++)
        add_argument(&self, *arguments);
    if (wfs_warm_files(self.files, self.count, &self.report, &problem) < 0 && !first.code)
        first = problem;
    if (wfs_prefetch_stops(&self.report))
        return wfs_fail(error, ECANCELED, "reading ahead was stopped");
    for (size_t i = 0; then && i < self.count; i++)
        then(context, self.files[i].path);
    return first.code ? wfs_fail_with(error, &first) : 0;
}

int wfs_prefetch(const char *const *models, const char *const *arguments,
                 wfs_prefetch_progress progress, void *context, wfs_error *error)
{
    return wfs_prefetch_each(models, arguments, progress, NULL, context, error);
}

#include "lib/fetch/choice.h"

#include <fnmatch.h>
#include <jansson.h>
#include <string.h>

#include "base/path.h"
#include "base/size.h"
#include "discover/probe.h"
#include "discover/search.h"
#include "format/files/file_name.h"
#include "format/files/unread.h"
#include "format/io/json_scan.h"

/* The largest tokenizers have about half of this. */
#define MAX_SMALL_SIZE (64 * WFS_MIB)
#define MAX_PIPELINE_SIZE WFS_MIB

/* What is asked for where a directory cannot be listed. */
static const char *const usual_names[] = {
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "merges.txt",
    "params.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
};

void wfs_choice_clear(wfs_choice *choice)
{
    free(choice->files);
    wfs_pool_clear(&choice->pool);
}

static int add_file(wfs_choice *self, const char *directory, const wfs_dirent *file,
                    wfs_error *error)
{
    /* This says what is wrong with a file that cannot be read. */
    WFS_AUTOPTR(wfs_source) source = wfs_dirent_source(directory, file, error);
    if (!source)
        return wfs_fail_with(error, error);
    wfs_chosen_file chosen = {wfs_pool_string(&self->pool, wfs_source_path(source)), file->stamp};
    return chosen.path && WFS_APPEND(self->files, self->count, chosen) ? 0 : wfs_fail_memory(error);
}

static bool may_hold_weights(const char *name)
{
    static const char others[] = "*@(.ot|.onnx?data*|.data|.distcp|.mlmodel|.pdparams|.engine)";
    return wfs_is_candidate(name) || wfs_unread_by_name(name) ||
           fnmatch(others, name, FNM_CASEFOLD | FNM_EXTMATCH) == 0;
}

static int add_small_files(wfs_choice *self, const char *directory, wfs_error *error)
{
    if (!self->wants_small_files)
        return 0;
    WFS_AUTO(wfs_text) names = {0};
    int result = wfs_store_list(self->store, directory, &names, error);
    bool is_unlisted = result == -ENOTSUP || result == -EACCES;
    if (!is_unlisted)
        WFS_TRY(result);
    for (size_t i = 0; is_unlisted && i < WFS_COUNT(usual_names); i++)
        wfs_text_add(&names, usual_names[i], strlen(usual_names[i]) + 1);
    WFS_AUTOFREE wfs_dirent *files = NULL;
    size_t count = 0;
    for (size_t at = 0; at < names.length; at += strlen(names.data + at) + 1)
        if (!may_hold_weights(names.data + at))
            names.failed |= !WFS_APPEND(files, count, (wfs_dirent){.name = names.data + at});
    if (names.failed)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_probe_entries(directory, files, count, &(wfs_scope){.store = self->store}, error));
    for (size_t i = 0; i < count; i++) {
        /* A store that hides its listing answers so for a file that it lacks. */
        bool is_absent = files[i].error == ENOENT || files[i].error == EACCES;
        if (!is_absent && !S_ISDIR(files[i].mode) && files[i].stamp.size <= MAX_SMALL_SIZE)
            WFS_TRY(add_file(self, directory, &files[i], error));
    }
    return 0;
}

static int add_checkpoint(wfs_choice *self, const wfs_fileset *fileset, wfs_error *error)
{
    if (!self->wants_weights)
        return 0;
    if (fileset->problem)
        return wfs_fail(error, EIO, "%s", fileset->problem);
    for (size_t i = 0; i < fileset->file_count; i++)
        WFS_TRY(add_file(self, fileset->directory, &fileset->files[i], error));
    return 0;
}

/* A component need not have weights, nor exist. */
static int add_component(wfs_choice *self, const char *name, wfs_error *error)
{
    char real[PATH_MAX];
    wfs_file_status status = wfs_store_look(self->store, self->directory, name, NULL, real);
    if (status.error == ENOMEM)
        return wfs_fail_memory(error);
    if (!S_ISDIR(status.mode))
        return 0;
    WFS_AUTO(wfs_spot) spot = {0};
    int result = 0;
    if (self->wants_weights)
        result = wfs_spot_look(&spot, self->store, real, error);
    if (result == 0 && self->wants_weights && !spot.fileset)
        result = wfs_search(&spot, self->store, real, wfs_spot_look, error);
    if (result == 0 && spot.fileset)
        result = add_checkpoint(self, spot.fileset, error);
    if (result != -ENOENT && !self->skips_components)
        WFS_TRY(result);
    return add_small_files(self, real, error);
}

/* Leaves *VALUE NULL if the directory has no file NAME. */
static int read_json(const wfs_choice *self, const char *name, json_t **value, wfs_error *error)
{
    wfs_dirent file =
        wfs_dirent_look(self->directory, name, &(wfs_scope){.store = self->store}, NULL);
    if (file.error == ENOENT)
        return 0;
    WFS_AUTOPTR(wfs_source) source = wfs_dirent_source(self->directory, &file, error);
    if (!source)
        return wfs_fail_with(error, error);
    if (file.stamp.size > MAX_PIPELINE_SIZE)
        return wfs_fail(error, EFBIG, "%s: is larger than the limit of %s", wfs_source_path(source),
                        WFS_SIZE(MAX_PIPELINE_SIZE));
    WFS_AUTOFREE char *text = calloc(file.stamp.size + 1, 1);
    if (!text)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_source_read(source, 0, text, file.stamp.size, error));
    json_error_t problem;
    *value = json_loads(text + strspn(text, "\xef\xbb\xbf"), 0, &problem);
    return *value ? 0 : wfs_fail(error, EIO, "%s: %s", wfs_source_path(source), problem.text);
}

/* diffusers lists each as "NAME": [LIBRARY, CLASS], and sentence-transformers as {"path": NAME}. */
static int add_components(wfs_choice *self, bool *is_pipeline, wfs_error *error)
{
    WFS_AUTOPTR(json_t) index = NULL;
    WFS_AUTOPTR(json_t) modules = NULL;
    WFS_TRY(read_json(self, "model_index.json", &index, error));
    WFS_TRY(read_json(self, "modules.json", &modules, error));
    *is_pipeline = index || json_array_size(modules);
    for (void *at = json_object_iter(index); at; at = json_object_iter_next(index, at))
        if (json_is_string(json_array_get(json_object_iter_value(at), 0)))
            WFS_TRY(add_component(self, json_object_iter_key(at), error));
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *path = json_string_value(json_object_get(json_array_get(modules, i), "path"));
        if (path)
            WFS_TRY(add_component(self, path, error));
    }
    return 0;
}

static int add_one_model(wfs_choice *self, const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_spot) spot = {0};
    WFS_TRY(wfs_spot_look(&spot, self->store, path, error));
    if (self->stays_at_top && !spot.fileset)
        return wfs_fail(error, ENOENT, "%s: it holds no checkpoint", path);
    WFS_TRY(wfs_search(&spot, self->store, path, wfs_spot_look, error));
    WFS_TRY(add_checkpoint(self, spot.fileset, error));
    if (strcmp(spot.fileset->directory, self->directory) == 0)
        return 0;
    return add_small_files(self, spot.fileset->directory, error);
}

int wfs_choose_files(wfs_choice *choice, const char *path, wfs_error *error)
{
    char real[PATH_MAX];
    int mode = wfs_store_resolve(choice->store, path, real, error);
    /* A name that no file has may be that of a set of shards. */
    if (mode != -ENOENT)
        WFS_TRY(mode);
    bool is_directory = mode >= 0 && S_ISDIR(mode);
    WFS_AUTOFREE char *directory = is_directory ? strdup(path) : wfs_path_parent(path);
    choice->directory = directory ? wfs_pool_string(&choice->pool, directory) : NULL;
    if (!choice->directory)
        return wfs_fail_memory(error);
    bool is_pipeline = false;
    if (is_directory)
        WFS_TRY(add_components(choice, &is_pipeline, error));
    if (!is_pipeline && (choice->wants_weights || mode < 0))
        WFS_TRY(add_one_model(choice, path, error));
    WFS_TRY(add_small_files(choice, directory, error));
    if (is_directory && choice->wants_small_files)
        WFS_TRY(add_component(choice, "additional_chat_templates", error));
    return 0;
}

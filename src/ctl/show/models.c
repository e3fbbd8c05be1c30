#include "ctl/show/models.h"

#include <string.h>

#include "base/path.h"
#include "base/size.h"
#include "ctl/output.h"
#include "format/files/unread.h"

/* Wide enough for Q4_K,Q6_K,F32; more types push the name to the right. */
#define TYPES_WIDTH 14
#define ROW "%-12s %10s %10s  "

typedef struct type_share {
    const char *dtype; /* borrowed from the checkpoint */
    uint64_t parameters;
} type_share;

typedef struct model {
    json_t *format;
    size_t tensors;
    uint64_t size;
    uint64_t parameters;
    type_share *types; /* the commonest first */
    size_t type_count;
} model;

typedef struct listing {
    wfs_model_list *list;
    const wfs_arguments *arguments;
    char top[PATH_MAX];      /* the real path of what is listed, if that is local */
    const char *directory;   /* that is being looked through */
    wfs_error first_problem; /* if the first path gave no checkpoint at all */
    wfs_json json;
    wfs_text unread; /* lines or a JSON array, which follow the checkpoints */
    wfs_json unread_json;
} listing;

static void model_clear(model *self)
{
    json_decref(self->format);
    free(self->types);
}

static bool count_tensor(model *self, const wfs_tensor *tensor)
{
    uint64_t elements = 1;
    for (size_t i = 0; i < tensor->rank; i++)
        elements *= tensor->shape[i];
    self->tensors++;
    self->size += tensor->size;
    self->parameters += elements;
    for (size_t i = 0; i < self->type_count; i++) {
        if (strcmp(self->types[i].dtype, tensor->dtype) == 0) {
            self->types[i].parameters += elements;
            return true;
        }
    }
    return WFS_APPEND(self->types, self->type_count, ((type_share){tensor->dtype, elements}));
}

static int compare_shares(const void *a, const void *b)
{
    const type_share *first = a;
    const type_share *second = b;
    if (first->parameters == second->parameters)
        return strcmp(first->dtype, second->dtype);
    return first->parameters > second->parameters ? -1 : 1;
}

static int measure(model *self, wfs_checkpoint *checkpoint, wfs_error *error)
{
    WFS_AUTOFREE char *description = wfs_checkpoint_json(checkpoint, error);
    if (!description)
        return wfs_fail_with(error, error);
    if (!(self->format = wfs_described(description, "format")))
        return wfs_fail_memory(error);
    for (size_t i = 0; i < wfs_checkpoint_count(checkpoint); i++)
        if (!count_tensor(self, wfs_checkpoint_tensor(checkpoint, i)))
            return wfs_fail_memory(error);
    if (self->types)
        qsort(self->types, self->type_count, sizeof(*self->types), compare_shares);
    return 0;
}

/* As model cards have it: 135M, 8.03B. */
static wfs_size_text format_parameters(uint64_t count)
{
    static const char *const units[] = {"", "K", "M", "B", "T", "P", "E"};
    double number = (double)count;
    size_t unit = 0;
    for (; number >= 999.5; unit++)
        number /= 1000;
    wfs_size_text text;
    snprintf(text.text, sizeof(text.text), "%.3g%s", number, units[unit]);
    return text;
}

static void add_name(const listing *self, wfs_text *out, const char *path)
{
    WFS_AUTOFREE char *id = wfs_hub_id_of(path);
    size_t length = strlen(self->top);
    if (length && strncmp(path, self->top, length) == 0 && path[length] == '/')
        path += length + 1;
    wfs_text_safe(out, id ? id : path);
}

static void add_row(const listing *self, const char *path, const model *m, const char *problem)
{
    wfs_text *out = &self->list->text;
    if (problem)
        wfs_text_printf(out, ROW, "FAILED", "-", "-");
    else
        wfs_text_printf(out, ROW, json_string_value(m->format), WFS_SIZE(m->size),
                        format_parameters(m->parameters).text);
    size_t start = out->length;
    for (size_t i = 0; !problem && i < m->type_count; i++) {
        wfs_text_puts(out, i ? "," : "");
        wfs_text_safe(out, m->types[i].dtype);
    }
    if (out->length == start)
        wfs_text_puts(out, "-");
    wfs_text_printf(out, "%*s ", (int)wfs_sub_sat(TYPES_WIDTH, out->length - start), "");
    add_name(self, out, path);
    wfs_text_puts(out, problem ? "\n  error: " : "");
    wfs_text_safe(out, problem);
    wfs_text_puts(out, "\n");
}

static void add_object(wfs_json *json, const char *path, const model *m, const char *problem)
{
    WFS_AUTOFREE char *id = wfs_hub_id_of(path);
    wfs_json_object(json, NULL);
    wfs_json_string(json, "path", path);
    wfs_json_string(json, "id", id);
    wfs_json_string(json, "format", json_string_value(m->format));
    wfs_json_number_or_null(json, "tensors", m->tensors, !problem);
    wfs_json_number_or_null(json, "size", m->size, !problem);
    wfs_json_number_or_null(json, "parameters", m->parameters, !problem);
    wfs_json_object(json, "dtypes");
    for (size_t i = 0; !problem && i < m->type_count; i++) {
        wfs_json_key(json, m->types[i].dtype, strlen(m->types[i].dtype));
        wfs_json_number(json, NULL, m->types[i].parameters);
    }
    wfs_json_end(json);
    wfs_json_string(json, "error", problem);
    wfs_json_end(json);
}

static void visit(void *context, const char *path, wfs_location *location, const wfs_error *problem)
{
    listing *self = context;
    wfs_error error;
    if (!location && !self->list->count)
        self->first_problem = *problem;
    if (path == self->arguments->paths[0])
        path = self->arguments->shown;
    WFS_AUTOPTR(wfs_checkpoint) checkpoint =
        location ? wfs_checkpoint_at(self->arguments->engine, location, &error) : NULL;
    WFS_AUTO(model) m = {0};
    if (location && (!checkpoint || measure(&m, checkpoint, &error) < 0))
        problem = &error;
    if (checkpoint)
        wfs_print_omissions(checkpoint);
    if (self->arguments->json)
        add_object(&self->json, path, &m, problem ? problem->message : NULL);
    else
        add_row(self, path, &m, problem ? problem->message : NULL);
    self->list->count++;
    self->list->damaged += problem != NULL;
}

static void mention_unread(void *context, const char *name, const char *message)
{
    listing *self = context;
    WFS_AUTOFREE char *path = wfs_path_join(self->directory, name);
    if (!path) {
        self->unread.failed = true;
    } else if (self->arguments->json) {
        wfs_json_object(&self->unread_json, NULL);
        wfs_json_string(&self->unread_json, "path", path);
        wfs_json_string(&self->unread_json, "reason", message);
        wfs_json_end(&self->unread_json);
    } else {
        add_name(self, &self->unread, path);
        wfs_text_printf(&self->unread, ": not read: %s\n", message);
    }
}

/* huggingface_hub gives a file its name once all of it is there, so a model that was being
 * downloaded has no checkpoint to be listed by. */
static void mention_downloads(listing *self, wfs_store *store, const char *repository)
{
    WFS_AUTOFREE char *blobs = wfs_path_join(repository, "blobs");
    WFS_AUTO(wfs_text) names = {0};
    self->unread.failed |= !blobs;
    if (!blobs || wfs_store_list(store, blobs, &names, NULL) < 0)
        return;
    self->directory = blobs;
    for (size_t at = 0; at < names.length; at += strlen(names.data + at) + 1)
        if (wfs_has_suffix(names.data + at, ".incomplete"))
            mention_unread(self, names.data + at, "an unfinished download");
}

static void visit_directory(void *context, wfs_store *store, const char *path)
{
    listing *self = context;
    self->directory = path;
    wfs_unread_list(store, path, false, mention_unread, self);
    if (wfs_slice_starts(wfs_slice_of(wfs_path_name(path)), "models--"))
        mention_downloads(self, store, path);
}

static void begin(listing *self)
{
    wfs_text *out = &self->list->text;
    if (!self->arguments->json) {
        wfs_text_printf(out, ROW "%-*s NAME\n", "FORMAT", "SIZE", "PARAMETERS", TYPES_WIDTH,
                        "TYPES");
        return;
    }
    self->json.out = out;
    wfs_json_object(&self->json, NULL);
    wfs_json_array(&self->json, "checkpoints");
    wfs_json_use_lines(&self->json);
    self->unread_json.out = &self->unread;
    wfs_json_array(&self->unread_json, NULL);
    wfs_json_use_lines(&self->unread_json);
}

static void end(listing *self)
{
    wfs_model_list *list = self->list;
    if (self->arguments->json) {
        wfs_json_end(&self->json);
        wfs_json_end(&self->unread_json);
        wfs_text_add(wfs_json_value(&self->json, "unread"), self->unread.data, self->unread.length);
        wfs_json_finish(&self->json);
    } else {
        wfs_text_printf(&list->text, "%s%zu checkpoint%s",
                        self->unread.data ? self->unread.data : "", list->count,
                        list->count == 1 ? "" : "s");
        if (list->damaged)
            wfs_text_printf(&list->text, ", of which %zu cannot be read", list->damaged);
        wfs_text_puts(&list->text, "\n");
    }
    list->text.failed |= self->unread.failed;
    wfs_text_clear(&self->unread);
}

int wfs_model_list_make(wfs_model_list *list, const wfs_arguments *arguments, const char *path,
                        wfs_error *error)
{
    listing self = {list, arguments};
    if (!realpath(path, self.top))
        self.top[0] = '\0';
    begin(&self);
    wfs_location_walk(path, &(wfs_visitor){visit, visit_directory, &self});
    end(&self);
    if (list->count == 1 && self.first_problem.code && self.first_problem.code != EIO)
        return wfs_fail_with(error, &self.first_problem);
    return 0;
}

void wfs_model_list_clear(wfs_model_list *list)
{
    wfs_text_clear(&list->text);
}

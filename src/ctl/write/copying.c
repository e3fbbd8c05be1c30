#include "ctl/write/copying.h"

#include <libgen.h>

#include "base/path.h"
#include "ctl/write/audience.h"
#include "format/files/file_name.h"
#include "format/parse.h"
#include "format/reader.h"
#include "format/safetensors/based.h"
#include "format/unfinished.h"
#include "source/store.h"

void wfs_copying_clear(wfs_copying *c)
{
    wfs_outputs_clear(&c->outputs);
    wfs_jobs_clear(&c->jobs);
    for (size_t i = 0; c->files && i < c->inventory.count; i++) {
        wfs_source_unref(c->files[i].source);
        wfs_manifest_unref(c->files[i].manifest);
        wfs_manifest_unref(c->files[i].difference);
        wfs_damage_clear(&c->files[i].damage);
    }
    wfs_bases_clear(&c->bases);
    wfs_inventory_clear(&c->inventory);
    free(c->files);
    free(c->staging);
}

mode_t wfs_copying_mode(const wfs_copying *c, const char *path)
{
    struct stat status;
    /* A remote file has no mode, so its copy gets what any new one does. */
    if (c->inventory.store)
        return S_ISDIR(wfs_store_look(c->inventory.store, path, ".", NULL, NULL).mode) ? 0777
                                                                                       : 0666;
    if (stat(path, &status) < 0)
        return S_IRUSR | S_IWUSR;
    wfs_audience audience = wfs_audience_in(c->outputs.staging);
    audience.mode = status.st_mode | S_IRUSR;
    wfs_audience_narrow(&audience, path, &status);
    return audience.mode;
}

/* Whether unpack takes the file for a packed one. A blob's name does not say what it holds. */
static int tell_packed(wfs_source *source, bool *is_packed, wfs_error *error)
{
    const char *name = wfs_path_name(wfs_source_path(source));
    char original[NAME_MAX + 1];
    char magic[sizeof(WFS_PACKED_MAGIC) - 1];
    *is_packed = wfs_packed_name(name, original);
    /* Without the suffix, it must not be "", "." or "..". */
    size_t stem = wfs_sub_sat(strlen(name), strlen(WFS_PACKED_SUFFIX));
    bool has_stem = stem > strlen("..") || strspn(name, ".") < stem;
    if (*is_packed || !has_stem || !wfs_has_suffix(name, WFS_PACKED_SUFFIX) ||
        wfs_source_size(source) < sizeof(magic))
        return 0;
    WFS_TRY(wfs_source_read(source, 0, magic, sizeof(magic), error));
    *is_packed = memcmp(magic, WFS_PACKED_MAGIC, sizeof(magic)) == 0;
    return 0;
}

char *wfs_copying_name(const wfs_copying *c, const wfs_copied_file *f, const char *path)
{
    if (!f->is_converted)
        return strdup(path);
    if (c->packs)
        return wfs_format("%s" WFS_PACKED_SUFFIX, path);
    return strndup(path, strlen(path) - strlen(WFS_PACKED_SUFFIX));
}

static int check_rival(const wfs_copying *c, size_t number, wfs_error *error)
{
    const wfs_item *item = &c->inventory.items[number];
    if (!c->files[number].is_converted || c->inventory.count == 1)
        return 0;
    WFS_AUTOFREE char *rival = wfs_copying_name(c, &c->files[number], item->path);
    if (!rival)
        return wfs_fail_memory(error);
    if (wfs_inventory_has(&c->inventory, rival))
        return wfs_fail(error, EEXIST, "%s: it would meet %s in one name; move one of them away",
                        item->path, wfs_path_name(rival));
    return 0;
}

/* Leaves MANIFEST NULL for a file that is something else than its name says. */
static int parse(wfs_store *store, const wfs_item *item, wfs_manifest **manifest, wfs_error *error)
{
    WFS_AUTOFREE char *directory = wfs_path_parent(item->path);
    wfs_dirent entry = {wfs_path_name(item->path), item->identity.stamp, item->mode,
                        .store = store};
    WFS_AUTOPTR(wfs_fileset) alone = directory ? wfs_fileset_single(directory, &entry) : NULL;
    if (!alone)
        return wfs_fail_memory(error);
    WFS_AUTOPTR(wfs_manifest) parsed = wfs_fileset_parse(alone, error);
    if (!parsed)
        return wfs_fail_with(error, error);
    if (parsed->format == wfs_safetensors_reader.format &&
        !(parsed->tensor_count && parsed->tensors->decoder))
        *manifest = WFS_STEAL(parsed);
    return 0;
}

/* Under any of its names, the first of which comes to have the manifest. */
static int find_safetensors(wfs_copying *c, wfs_error *error)
{
    for (size_t i = 0; i < c->inventory.count; i++) {
        const wfs_item *item = &c->inventory.items[i];
        wfs_manifest **manifest = &c->files[item->first].manifest;
        WFS_TRY(wfs_item_check(item, error));
        if (S_ISREG(item->mode) && !*manifest &&
            wfs_is_named_safetensors(wfs_path_name(item->path)))
            WFS_TRY(parse(c->inventory.store, item, manifest, error));
    }
    return 0;
}

/* The base belongs to a directory, so a file with several names gets none. Nor does a rank's file,
 * since only stored pieces can be joined. */
static int choose_bases(wfs_copying *c, wfs_error *error)
{
    const wfs_item *items = c->inventory.items;
    bool has_files = false;
    bool has_base = false;
    for (size_t i = 0; i < c->inventory.count; i++) {
        wfs_copied_file *f = &c->files[i];
        if (items[i].first != i)
            c->files[items[i].first].base = NULL;
        if (!f->manifest || wfs_rank_file_name(wfs_path_name(items[i].path), NULL))
            continue;
        WFS_TRY(wfs_bases_choose(&c->bases, c->base, &c->inventory, &items[i], c->out, &f->base,
                                 error));
        has_files = true;
        has_base |= f->base->manifest != NULL;
    }
    if (has_files && !has_base)
        return wfs_fail(error, ENOENT, "%s: it holds no checkpoint to be the base", c->base);
    return 0;
}

/* Leaves F without a `difference` if SOURCE is none. */
static int open_difference(wfs_copying *c, const wfs_item *item, wfs_source *source,
                           wfs_copied_file *f, wfs_error *error)
{
    WFS_AUTO(wfs_difference) difference = {0};
    wfs_base *base;
    WFS_TRY(wfs_difference_open(source, &difference, error));
    if (!difference.count)
        return 0;
    if (wfs_difference_check_length(source, &difference, error) < 0)
        WFS_TRY(c->keeps_going ? wfs_damage_note(&f->damage, error) : wfs_fail_with(error, error));
    WFS_TRY(wfs_bases_find(&c->bases, item, source, &base, error));
    f->content.size = difference.size;
    f->difference = wfs_difference_parse(source, base->manifest, error);
    return f->difference ? 0 : wfs_fail_with(error, error);
}

static int examine(wfs_copying *c, size_t number, wfs_error *error)
{
    const wfs_item *item = &c->inventory.items[number];
    wfs_copied_file *f = &c->files[number];
    bool is_packed;
    WFS_TRY(wfs_item_check(item, error));
    if (S_ISDIR(item->mode))
        return wfs_outputs_add_directory(&c->outputs, wfs_path_join(c->out, item->below),
                                         wfs_copying_mode(c, item->path), error);
    bool names_base = strcmp(wfs_path_name(item->path), WFS_BASE_FILE) == 0;
    if (names_base && c->packs)
        return wfs_fail(error, EEXIST,
                        "%s: unpack would not give it back, since it names the base of packed "
                        "files; unpack those first, or move it away",
                        item->path);
    if (names_base)
        return 0;
    WFS_AUTOPTR(wfs_source) source =
        wfs_store_source(c->inventory.store, item->path, &item->identity.stamp, error);
    if (!source)
        return wfs_fail_with(error, error);
    WFS_TRY(tell_packed(source, &is_packed, error));
    if (c->packs && is_packed)
        return wfs_fail(error, EEXIST,
                        "%s: unpack would not give it back, since it takes it for a packed file; "
                        "unpack it first, or move it away",
                        item->path);
    f->is_converted = is_packed || c->files[item->first].manifest;
    f->content.size = wfs_source_size(source);
    WFS_TRY(check_rival(c, number, error));
    if (is_packed)
        WFS_TRY(open_difference(c, item, source, f, error));
    if (c->keeps_going && !f->difference) {
        WFS_TRY(wfs_recovery_open(source, is_packed, &f->content, &f->damage, error));
    } else if (!f->difference) {
        WFS_TRY(wfs_source_check_finished(source, error));
        if (is_packed)
            WFS_TRY(wfs_packed_open(source, &f->content, error));
    }
    f->source = WFS_STEAL(source);
    return 0;
}

int wfs_copying_fault(const wfs_copying *c, wfs_copied_file *f, wfs_error *error)
{
    if (c->keeps_going)
        return wfs_damage_note(&f->damage, error);
    if (c->packs || error->code == ENOMEM || c->inventory.store)
        return wfs_fail_with(error, error);
    return wfs_fail(error, error->code, "%s; unpack --keep-going recovers all else",
                    error->message);
}

/* A file is written; if it is packed, it is hashed first; and pack reads every file back. */
static uint64_t passes_over(const wfs_copying *c, const wfs_copied_file *f)
{
    return 1U + (f->manifest != NULL) + c->packs;
}

static int examine_all(wfs_copying *c, const char *path, wfs_error *error)
{
    WFS_TRY(wfs_inventory_take(&c->inventory, path, c->out, error));
    if (!(c->files = calloc(c->inventory.count + 1, sizeof(wfs_copied_file))))
        return wfs_fail_memory(error);
    if (c->packs)
        WFS_TRY(find_safetensors(c, error));
    if (c->base)
        WFS_TRY(choose_bases(c, error));
    bool has_work = false;
    for (size_t i = 0; i < c->inventory.count; i++) {
        wfs_copied_file *f = &c->files[i];
        if (examine(c, i, error) < 0)
            WFS_TRY(wfs_copying_fault(c, f, error));
        has_work |= f->is_converted || f->damage.cause;
        if (f->source && c->inventory.items[i].first == i)
            c->jobs.total += f->content.size * passes_over(c, f);
    }
    if (!has_work)
        return wfs_fail(error, ENOENT, "%s: it holds no %s file",
                        c->inventory.store ? c->inventory.top : path,
                        c->packs ? "unpacked safetensors" : "packed");
    return 0;
}

/* The files wait on the file system that OUT is or will be on. */
static int prepare_out(wfs_copying *c, const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_text) names = {0};
    struct stat status;
    if (!*c->out)
        return wfs_fail(error, ENOENT, "the path to write is empty");
    if (lstat(c->out, &status) == 0) {
        if (wfs_store_list(NULL, c->out, &names, NULL) < 0 || names.length)
            return wfs_fail(error, EEXIST, "%s: it exists, and is not an empty directory", c->out);
        c->outputs.staging = c->out;
        return 0;
    }
    if (!(c->staging = strdup(c->out)))
        return wfs_fail_memory(error);
    c->outputs.staging = dirname(c->staging);
    bool is_directory = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    return wfs_outputs_add_directory(&c->outputs, strdup(c->out),
                                     is_directory ? wfs_copying_mode(c, path) : 0777, error);
}

int wfs_copying_plan(wfs_copying *c, const char *path, wfs_error *error)
{
    WFS_TRY(prepare_out(c, path, error));
    return examine_all(c, path, error);
}

#include "format/files/siblings.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/fork.h"
#include "format/files/dirent.h"
#include "format/files/file_name.h"

/* Bytes of names from which reading a directory takes longer than opening a checkpoint in it. */
#define MIN_REMEMBERED 8192
/* Seconds. On some file systems a directory's mtime is coarse, or never moves. */
#define MEMORY_SPAN 1.0

/* Any index may claim a file, so opening one takes all of its directory's names. Those of the last
 * large directory are remembered, for the program that opens each of its files in turn. */
static struct {
    pthread_mutex_t lock;
    wfs_stamp directory;
    double read_at;
    wfs_text groupers;
} last = {.lock = PTHREAD_MUTEX_INITIALIZER};
WFS_HOLD_ACROSS_FORK(&last.lock, (void)0)

static void add_name(wfs_text *names, const char *name)
{
    wfs_text_add(names, name, strlen(name) + 1);
}

static const char *after(const char *name)
{
    return name + strlen(name) + 1;
}

/* Whether NAME is a numbered shard, and if so its set's name. */
static bool find_set(const char *name, char set[NAME_MAX + 1])
{
    wfs_numbering ignored;
    if (!wfs_rank_file_name(name, NULL))
        return wfs_shard_name(name, &ignored, set);
    memcpy(set, WFS_JOINED_NAME, sizeof(WFS_JOINED_NAME));
    return true;
}

/* Appends three strings for each index and numbered shard: "i" or "s", its name, its set's name. */
static void find_groupers(const wfs_text *names, wfs_text *groupers)
{
    char set[NAME_MAX + 1];
    char original[NAME_MAX + 1];
    for (const char *own = names->data; own < names->data + names->length; own = after(own)) {
        const char *name = wfs_packed_name(own, original) ? original : own;
        bool is_index = wfs_index_name(name, set);
        if (!is_index && !find_set(name, set))
            continue;
        add_name(groupers, is_index ? "i" : "s");
        add_name(groupers, name);
        add_name(groupers, set);
    }
}

static bool recall(const wfs_stamp *directory, wfs_text *groupers)
{
    WFS_LOCK(&last.lock);
    if (!wfs_stamp_equal(&last.directory, directory) || wfs_now() - last.read_at > MEMORY_SPAN)
        return false;
    wfs_text_add(groupers, last.groupers.data, last.groupers.length);
    return true;
}

static int read_groupers(wfs_store *store, const char *directory, wfs_text *groupers,
                         wfs_error *error)
{
    wfs_stamp stamp = wfs_store_look(store, directory, ".", NULL, NULL).stamp;
    bool has_version = stamp.inode != 0;
    if (has_version && recall(&stamp, groupers))
        return 0;
    /* A change within the same tick of the clock would leave the mtime as it is. */
    bool is_quiet = has_version && time(NULL) - stamp.seconds > 1;
    double read_at = wfs_now();
    WFS_AUTO(wfs_text) names = {0};
    WFS_TRY(wfs_store_list(store, directory, &names, error));
    find_groupers(&names, groupers);
    if (!is_quiet || names.length < MIN_REMEMBERED || groupers->failed)
        return 0;
    WFS_LOCK(&last.lock);
    wfs_text_clear(&last.groupers);
    wfs_text_add(&last.groupers, groupers->data, groupers->length);
    last.directory = last.groupers.failed ? (wfs_stamp){0} : stamp;
    last.read_at = read_at;
    return 0;
}

static void add_if_there(wfs_store *store, const char *directory, const char *name, wfs_text *names)
{
    int error = wfs_dirent_look(directory, name, &(wfs_scope){.store = store}, NULL).error;
    /* A store that hides its listing answers so for a file that it lacks. */
    if (error != ENOENT && error != EACCES)
        add_name(names, name);
}

/* Where nothing can be listed, a numbered SHARD's name tells those of its siblings and its index.
 */
static void guess_siblings(wfs_store *store, const char *directory, const char *shard,
                           wfs_text *names)
{
    wfs_numbering n;
    char set[NAME_MAX + 1];
    char name[2 * NAME_MAX];
    const char *extension = wfs_shard_name(shard, &n, set) ? wfs_checkpoint_extension(set) : NULL;
    if (!extension || wfs_rank_file_name(shard, NULL))
        return;
    /* "-10-of-12" follows "-9-of-12", unless there is a "-09-of-12". */
    int digits = n.digits;
    const char *rest = shard + n.start + 1 + n.digits;
    snprintf(name, sizeof(name), "%.*s-1%s", (int)n.start, shard, rest);
    if (shard[n.start + 1] != '0' &&
        !wfs_dirent_look(directory, name, &(wfs_scope){.store = store}, NULL).error)
        digits = 1;
    for (uint32_t number = 0; number <= n.total; number++) {
        snprintf(name, sizeof(name), "%.*s-%0*u%s", (int)n.start, shard, digits, number, rest);
        /* Some writers count from 0, and may end one short of the total. */
        if (number == 0 || number == n.total)
            add_if_there(store, directory, name, names);
        else
            add_name(names, name);
    }
    snprintf(name, sizeof(name), "%s.index.json", set);
    add_if_there(store, directory, name, names);
    /* "model.fp16.safetensors" has "model.safetensors.index.fp16.json". */
    const char *variant = memrchr(set, '.', (size_t)(extension - set));
    if (!variant)
        return;
    snprintf(name, sizeof(name), "%.*s%s.index%.*s.json", (int)(variant - set), set, extension,
             (int)(extension - variant), variant);
    add_if_there(store, directory, name, names);
}

int wfs_names_related(wfs_store *store, const char *directory, const char *file, bool is_head,
                      wfs_text *names, wfs_error *error)
{
    char set[NAME_MAX + 1];
    char original[NAME_MAX + 1];
    add_name(names, file);
    file = wfs_packed_name(file, original) ? original : file;
    bool is_derivation = wfs_derivation_name(file, set);
    bool is_index = is_derivation || wfs_index_name(file, set);
    is_head |= is_derivation;
    bool is_shard = !is_index && find_set(file, set);
    const char *own = is_index || is_shard ? set : file;
    add_name(names, own);
    if (wfs_has_suffix(file, WFS_DISTRIBUTED_SUFFIX))
        add_name(names, WFS_DISTRIBUTED_HEAD);

    WFS_AUTO(wfs_text) groupers = {0};
    int result = is_head && !is_shard ? 0 : read_groupers(store, directory, &groupers, error);
    /* A directory that cannot be listed still gives the file itself. */
    if (result < 0 && result != -EACCES && result != -ENOTSUP)
        return result;
    if (result < 0 && store && is_shard)
        guess_siblings(store, directory, file, names);
    for (size_t at = 0; !groupers.failed && at < groupers.length;) {
        const char *kind = groupers.data + at;
        const char *name = after(kind);
        const char *its_set = after(name);
        if (*kind == 'i' ? !is_head : strcmp(its_set, own) == 0) {
            add_name(names, name);
            add_name(names, its_set);
        }
        at = (size_t)(after(its_set) - groupers.data);
    }
    return names->failed || groupers.failed ? wfs_fail_memory(error) : 0;
}

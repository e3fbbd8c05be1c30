#include "source/stores/remote_source.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "source/cache/object.h"
#include "source/interrupt.h"

typedef struct remote_source {
    wfs_site *site;
    wfs_remote_check check;
    wfs_remote_version version;
    wfs_digest identity;
    wfs_object *object;
    /* While it is open, either the copy in the site's folder is, or the object. */
    int copy;
    wfs_remote_use use;
    atomic_bool awaits_copy; /* so nothing has been announced to the object */
} remote_source;

int wfs_remote_entry_identify(wfs_remote_entry *entry, wfs_error *error)
{
    const wfs_site *site = entry->site;
    const wfs_remote_file *file = &entry->file;
    WFS_AUTO(wfs_text) identity = {0};
    wfs_text_printf(&identity, "%d\n%s\n%" PRIu64 "\n", file->version_kind, file->version,
                    file->size);
    site->protocol->identify(site->self, entry->below, &identity);
    if (identity.failed)
        return wfs_fail_memory(error);
    entry->identity = wfs_digest_of(identity.data, identity.length);
    entry->stamp =
        (wfs_stamp){.device = WFS_NO_DEVICE,
                    .inode = wfs_hash_string(wfs_hash_string(0, site->root), entry->below),
                    .size = file->size,
                    .seconds = file->modified,
                    .changed = wfs_hash_string(0, entry->identity.text) | 1};
    return 0;
}

static int fetch(void *context, wfs_http_range *range, wfs_error *error)
{
    remote_source *self = context;
    return self->site->protocol->fetch(self->site->self, &self->version, range, error);
}

static int open_copy(const remote_source *self)
{
    return wfs_folder_open_copy(&self->site->folder, self->version.below, &self->version.file,
                                &self->identity);
}

/* A fetcher that is stopped keeps its lock, and is waited for as long as a block's claim is. */
static bool is_being_fetched(const remote_source *self)
{
    return wfs_folder_is_fetching(&self->site->folder, &self->version.file, &self->identity,
                                  self->site->settings.timeout / 2);
}

/* Sets COPY to a descriptor, or to -1 if the object has to be read after all. */
static int await_copy(remote_source *self, int *copy, wfs_error *error)
{
    *copy = -1;
    if (!self->awaits_copy)
        return 0;
    while (is_being_fetched(self)) {
        if (wfs_is_interrupted())
            return wfs_fail_interrupted(error, self->version.name);
        wfs_sleep(WFS_INTERRUPT_PERIOD);
    }
    *copy = open_copy(self);
    if (*copy < 0 && atomic_exchange(&self->awaits_copy, false))
        wfs_object_announce(self->object, 0, self->version.file.size);
    return 0;
}

static int open_source(void *context, wfs_error *error)
{
    remote_source *self = context;
    self->awaits_copy = false;
    self->copy = open_copy(self);
    return self->copy >= 0 ? 0 : wfs_object_open(self->object, error);
}

static void close_source(void *context)
{
    remote_source *self = context;
    if (self->copy >= 0)
        close(wfs_steal_fd(&self->copy));
    else
        wfs_object_close(self->object);
}

static int read_source(void *context, uint64_t offset, struct iovec *vectors, size_t count,
                       wfs_error *error)
{
    remote_source *self = context;
    /* It is read through find_whole's descriptor, unless there was no room for that. */
    if (self->copy >= 0)
        return wfs_fail(error, EIO, "%s: its fetched copy cannot be opened", self->version.name);
    WFS_AUTOCLOSE int copy = -1;
    WFS_TRY(await_copy(self, &copy, error));
    for (size_t i = 0; i < count; offset += vectors[i++].iov_len) {
        void *to = vectors[i].iov_base;
        size_t length = vectors[i].iov_len;
        if (copy < 0 || pread(copy, to, length, (off_t)offset) != (ssize_t)length)
            WFS_TRY(wfs_object_read(self->object, offset, to, length, error));
    }
    return 0;
}

static void announce(void *context, uint64_t offset, uint64_t length)
{
    remote_source *self = context;
    if (self->copy >= 0)
        return;
    if (self->use == WFS_REMOTE_READ && length > self->version.file.size / 2 &&
        is_being_fetched(self))
        self->awaits_copy = true;
    if (!self->awaits_copy)
        wfs_object_announce(self->object, offset, length);
}

static int find_whole(void *context)
{
    remote_source *self = context;
    if (self->copy >= 0)
        return fcntl(self->copy, F_DUPFD_CLOEXEC, 0);
    return wfs_object_find_whole(self->object);
}

static int fetch_whole(void *context, wfs_error *error)
{
    remote_source *self = context;
    if (self->copy >= 0)
        return -ENOTSUP;
    int copy;
    WFS_TRY(await_copy(self, &copy, error));
    return copy >= 0 ? copy : wfs_object_fetch_whole(self->object, error);
}

static int check_source(void *context, wfs_error *error)
{
    remote_source *self = context;
    return self->check(self->site, &self->version, error);
}

static void free_source(void *context)
{
    remote_source *self = context;
    if (self->object)
        wfs_object_free(self->object);
    free(self->version.name);
    free(self->version.below);
    free(self->version.address);
    free(self);
}

WFS_DEFINE_AUTOPTR(remote_source, free_source)

static const wfs_source_kind kind = {.has_high_latency = true,
                                     .read = read_source,
                                     .check = check_source,
                                     .free = free_source,
                                     .open = open_source,
                                     .close = close_source,
                                     .announce = announce,
                                     .find_whole = find_whole,
                                     .fetch_whole = fetch_whole};

wfs_source *wfs_remote_source_new(const wfs_remote_entry *entry, wfs_remote_use use,
                                  wfs_error *error)
{
    WFS_AUTOPTR(remote_source) self = malloc(sizeof(*self));
    if (!self)
        return wfs_fail_memory_null(error);
    *self = (remote_source){.site = entry->site,
                            .check = entry->check,
                            .version = {.name = strdup(entry->name),
                                        .below = strdup(entry->below),
                                        .file = entry->file},
                            .identity = entry->identity,
                            .use = use,
                            .copy = -1};
    if (!self->version.name || !self->version.below)
        return wfs_fail_memory_null(error);
    wfs_object_origin origin = {.name = self->version.name,
                                .identity = entry->identity,
                                .size = entry->file.size,
                                .fetch = fetch,
                                .context = self};
    wfs_remote_settings settings = entry->site->settings;
    if (use == WFS_FETCH_PAST_CACHE)
        settings.cache_limit = 0;
    self->object = wfs_object_new(&origin, &settings, error);
    if (!self->object)
        return NULL;
    wfs_source *source = wfs_source_of_kind(&kind, WFS_STEAL(self), entry->name, &entry->stamp);
    return source ? source : wfs_fail_memory_null(error);
}

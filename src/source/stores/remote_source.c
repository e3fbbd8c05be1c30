#include "source/stores/remote_source.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>

#include "source/cache/object.h"

typedef struct remote_source {
    wfs_site *site;
    wfs_remote_check check;
    wfs_remote_version version;
    wfs_object *object;
    /* While it is open, either another program's copy is, or the object. */
    int copy;
} remote_source;

static int identify(const wfs_site *site, const char *below, const wfs_remote_file *file,
                    wfs_digest *digest, wfs_error *error)
{
    WFS_AUTO(wfs_text) identity = {0};
    wfs_text_printf(&identity, "%d\n%s\n%" PRIu64 "\n", file->version_kind, file->version,
                    file->size);
    site->protocol->identify(site->self, below, &identity);
    if (identity.failed)
        return wfs_fail_memory(error);
    *digest = wfs_digest_of(identity.data, identity.length);
    return 0;
}

int wfs_remote_stamp(const wfs_site *site, const char *below, const wfs_remote_file *file,
                     wfs_stamp *stamp, wfs_error *error)
{
    wfs_digest digest;
    WFS_TRY(identify(site, below, file, &digest, error));
    *stamp = (wfs_stamp){.device = WFS_NO_DEVICE,
                         .inode = wfs_hash_string(wfs_hash_string(0, site->root), below),
                         .size = file->size,
                         .seconds = file->modified,
                         .changed = wfs_hash_string(0, digest.text) | 1};
    return 0;
}

static int fetch(void *context, wfs_http_range *range, wfs_error *error)
{
    remote_source *self = context;
    return self->site->protocol->fetch(self->site->self, &self->version, range, error);
}

static int open_source(void *context, wfs_error *error)
{
    remote_source *self = context;
    const wfs_site *site = self->site;
    self->copy = -1;
    if (site->protocol->find_copy)
        self->copy = site->protocol->find_copy(site->self, &self->version);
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
        return wfs_fail(error, EIO, "%s: its copy in the Hub's cache cannot be opened",
                        self->version.name);
    for (size_t i = 0; i < count; offset += vectors[i++].iov_len)
        WFS_TRY(
            wfs_object_read(self->object, offset, vectors[i].iov_base, vectors[i].iov_len, error));
    return 0;
}

static void announce(void *context, uint64_t offset, uint64_t length)
{
    remote_source *self = context;
    if (self->copy < 0)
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
    return self->copy >= 0 ? -ENOTSUP : wfs_object_fetch_whole(self->object, error);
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

wfs_source *wfs_remote_source_new(wfs_site *site, const char *below, const char *name,
                                  const wfs_remote_file *file, const wfs_stamp *stamp,
                                  wfs_remote_check check, wfs_error *error)
{
    WFS_AUTOPTR(remote_source) self = malloc(sizeof(*self));
    if (!self)
        return wfs_fail_memory_null(error);
    *self =
        (remote_source){.site = site,
                        .check = check,
                        .version = {.name = strdup(name), .below = strdup(below), .file = *file},
                        .copy = -1};
    if (!self->version.name || !self->version.below)
        return wfs_fail_memory_null(error);
    wfs_object_origin origin = {
        .name = self->version.name, .size = file->size, .fetch = fetch, .context = self};
    if (identify(site, below, file, &origin.identity, error) < 0)
        return NULL;
    self->object = wfs_object_new(&origin, &site->settings, error);
    if (!self->object)
        return NULL;
    wfs_source *source = wfs_source_of_kind(&kind, WFS_STEAL(self), name, stamp);
    return source ? source : wfs_fail_memory_null(error);
}

/* wfs_claim_copy, and the builder's way from there to wfs_publish. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>

#include "format/describe.h"
#include "lib/attach.h"
#include "lib/lease.h"
#include "lib/waiting.h"

/* Random, since ids repeat across containers. A forked child's thread is another than its parent's.
 */
static uint64_t this_claimant(void)
{
    static _Thread_local uint64_t number;
    if (!number && getrandom(&number, sizeof(number), 0) < 0)
        return 0;
    return number + (uint64_t)getpid();
}

/* Of all that a builder can see besides the bytes. The JSON has the metadata even for a process
 * that cannot read a mount's source. */
static int hash_description(wfs_checkpoint *checkpoint, uint64_t *hash, wfs_error *error)
{
    WFS_AUTOFREE char *json = wfs_checkpoint_json(checkpoint, error);
    if (!json)
        return wfs_fail_with(error, error);
    wfs_slice metadata = wfs_described_metadata(json);
    WFS_AUTO(wfs_text) tensors = {0};
    wfs_describe_records(&tensors, checkpoint->manifest);
    *hash = wfs_hash(wfs_hash(0, tensors.data, tensors.length), metadata.bytes, metadata.length);
    return tensors.failed ? wfs_fail_memory(error) : 0;
}

static int ask(wfs_lease *lease, wfs_checkpoint *checkpoint, const char *key,
               const wfs_progress_hook *progress, wfs_error *error)
{
    if (!*key || strlen(key) > WFS_MAX_KEY)
        return wfs_fail(error, EINVAL, "a key has 1 to %d bytes", WFS_MAX_KEY);
    if (!wfs_checkpoint_readable(checkpoint, error))
        return wfs_fail_with(error, error);
    wfs_service_request request = {
        .ask = WFS_ASK_CLAIM, .device = lease->device, .claimant = this_claimant()};
    WFS_TRY(hash_description(checkpoint, &request.description, error));
    memcpy(request.key, key, strlen(key));
    WFS_TRY(wfs_ask_for_copy(checkpoint, &request, progress, &lease->answer, error));
    lease->builds = !lease->answer.report.total;
    if (lease->builds)
        lease->manifest = wfs_manifest_ref(checkpoint->readable);
    return 0;
}

static int take_chunks(wfs_lease *lease, uint64_t size, wfs_error *error)
{
    wfs_answer *answer = &lease->answer;
    while (lease->mapped < size) {
        WFS_TRY(wfs_service_step(answer, (wfs_claim_step){.total = lease->total}, -1, error));
        if (!lease->size)
            WFS_TRY(wfs_lease_reserve(lease, answer->report.total, error));
        WFS_AUTOCLOSE int fd = wfs_steal_fd(&answer->fd);
        WFS_TRY(wfs_lease_extend(lease, fd, answer->report.size, error));
    }
    return 0;
}

/* OFFERED is the builder's note, or -1. */
static int finish(wfs_lease *lease, int offered, wfs_error *error)
{
    WFS_TRY(wfs_lease_settle(lease, error));
    WFS_TRY(wfs_service_step(&lease->answer, (wfs_claim_step){.is_last = true}, offered, error));
    WFS_AUTOCLOSE int fd = wfs_steal_fd(&lease->answer.fd);
    off_t size = lseek(fd, 0, SEEK_END);
    WFS_AUTOFREE char *note = size < 0 ? NULL : calloc((size_t)size + 1, 1);
    if (!note || pread(fd, note, (size_t)size, 0) != size)
        return wfs_fail(error, errno, "%s: the copy's note cannot be read: %m",
                        lease->answer.address);
    lease->note = WFS_STEAL(note);
    lease->note_size = (size_t)size;
    lease->builds = false;
    wfs_lease_share_with_children(lease);
    return 0;
}

wfs_lease *wfs_claim_copy(wfs_checkpoint *checkpoint, const char *key, const char *device,
                          unsigned flags, wfs_progress progress, void *context, wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    WFS_AUTOPTR(wfs_lease) lease = wfs_lease_new(__func__, device, flags, error);
    if (!lease || ask(lease, checkpoint, key, &(wfs_progress_hook){progress, context}, error) < 0)
        return NULL;
    if (!lease->builds &&
        (take_chunks(lease, lease->answer.report.total, error) < 0 || finish(lease, -1, error) < 0))
        return NULL;
    return WFS_STEAL(lease);
}

const void *wfs_lease_note(const wfs_lease *lease, size_t *size)
{
    if (size)
        *size = lease->note_size;
    return lease->note;
}

static int check_builder(const wfs_lease *lease, wfs_error *error)
{
    if (!lease->builds || lease->owner != getpid())
        return wfs_fail(error, EPERM, "this process is not building that copy");
    return 0;
}

static int give_up_unless(int result, wfs_lease *lease)
{
    if (result < 0)
        wfs_lease_give_up(lease);
    return result;
}

int wfs_lease_grow(wfs_lease *lease, uint64_t size, uint64_t total, wfs_error *error)
{
    WFS_TRY(check_builder(lease, error));
    if (!size || size > total || (lease->total && total != lease->total))
        return wfs_fail(error, EINVAL,
                        "give a size from 1 to the total, and always the same total");
    lease->total = total;
    return give_up_unless(take_chunks(lease, size, error), lease);
}

static int publish(wfs_lease *lease, const void *note, size_t size, wfs_error *error)
{
    WFS_WAITING(waiting, NULL);
    /* The builder has read the files by itself, perhaps in a later version than the key's. */
    WFS_TRY(wfs_manifest_check_paths(lease->manifest, error));
    wfs_manifest_unref(WFS_STEAL(lease->manifest));
    WFS_AUTOCLOSE int fd = memfd_create("weightfs-note", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || write(fd, note, size) != (ssize_t)size ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW) < 0)
        return wfs_fail(error, errno, "cannot put the note into shared memory: %m");
    return finish(lease, fd, error);
}

int wfs_publish(wfs_lease *lease, const void *note, size_t size, wfs_error *error)
{
    WFS_TRY(check_builder(lease, error));
    if (size > WFS_MAX_NOTE)
        return wfs_fail(error, EINVAL, "the note has %zu bytes, and may have %d", size,
                        WFS_MAX_NOTE);
    if (!lease->size || lease->mapped < lease->size)
        return wfs_fail(error, EINVAL, "the copy has not been grown to its whole size");
    return give_up_unless(publish(lease, note, size, error), lease);
}

/* Resident copies: one copy of a checkpoint that a service keeps and processes share.
 *
 * For a path inside a mount, the service is the mount's. For any other it is the user's own, which
 * wfs_attach and wfs_keep start if need be. A DEVICE is "cpu",
 * "cuda" or "cuda:N", numbered as this process numbers its GPUs. */
#ifndef WEIGHTFS_RESIDENT_H
#define WEIGHTFS_RESIDENT_H

#include <weightfs/checkpoint.h>

typedef struct wfs_lease wfs_lease;

/* On "cpu": map the copy so that a write goes to a private page instead of faulting. */
#define WFS_ATTACH_COPY_ON_WRITE 1u

/* Makes CHECKPOINT resident on DEVICE unless it is already, and maps the copy read-only. Each
 * tensor lies at its layout_offset. The mapping outlives the checkpoint, the mount and the service;
 * it ends with wfs_lease_release, before which the caller finishes its own work on it. */
WFS_API wfs_lease *wfs_attach(wfs_checkpoint *checkpoint, const char *device, unsigned flags,
                              wfs_progress progress, void *context, wfs_error *error);
WFS_API void *wfs_lease_data(const wfs_lease *lease);
/* The bytes at wfs_lease_data, which may be more than the copy needs. */
WFS_API uint64_t wfs_lease_size(const wfs_lease *lease);
WFS_API void wfs_lease_release(wfs_lease *lease);

/* Publishing: sharing what a program makes from a checkpoint, rather than its raw tensors. */
#define WFS_MAX_KEY 255
#define WFS_MAX_NOTE (64 << 20)

/* Attaches the copy that was published for this version of CHECKPOINT under KEY, a text that must
 * cover all else that shapes its bytes. If another process is building it, this waits. If none is,
 * the lease has no note, and the caller is the builder: it fills the copy and publishes it, or
 * releases the lease, and then the next one builds. EDEADLK if the copy could be finished only
 * after one that this thread has claimed and not published. FLAGS are those of wfs_attach. */
WFS_API wfs_lease *wfs_claim_copy(wfs_checkpoint *checkpoint, const char *key, const char *device,
                                  unsigned flags, wfs_progress progress, void *context,
                                  wfs_error *error);
/* What the builder gave to wfs_publish, or NULL. Owned by the lease. SIZE may be NULL. */
WFS_API const void *wfs_lease_note(const wfs_lease *lease, size_t *size);
/* Makes the first SIZE bytes at wfs_lease_data writable; new ones are zero. TOTAL is the copy's
 * size, the same in each call. Growing in steps lets the builder free its own tensors as it goes.
 */
WFS_API int wfs_lease_grow(wfs_lease *lease, uint64_t size, uint64_t total, wfs_error *error);
/* Ends the building of a copy that has grown to its total. NOTE tells the others where things lie
 * in it. The lease is then like theirs, at the same address. ESTALE if the checkpoint has changed.
 */
WFS_API int wfs_publish(wfs_lease *lease, const void *note, size_t size, wfs_error *error);
/* Passes the building on to the next process, but keeps what is mapped until wfs_lease_release. It
 * does nothing to a lease that is not building. */
WFS_API void wfs_lease_give_up(wfs_lease *lease);

/* Makes CHECKPOINT resident on DEVICE and keeps it there until wfs_evict. */
WFS_API int wfs_keep(wfs_checkpoint *checkpoint, const char *device, wfs_progress progress,
                     void *context, wfs_error *error);

/* Every copy in PATH's service that no process holds, rather than those of the checkpoint at PATH.
 * PATH may then be NULL, for the user's own service. */
#define WFS_EVICT_ALL 1u
/* Leave the copies that wfs_keep keeps. */
#define WFS_EVICT_SPARE_KEPT 2u

/* Drops resident copies on DEVICE, or on any device if that is NULL, and stores the bytes that this
 * freed in FREED, which may be NULL. Without WFS_EVICT_ALL, a copy that is held gives EBUSY. */
WFS_API int wfs_evict(const char *path, const char *device, unsigned flags, uint64_t *freed,
                      wfs_error *error);

/* The state of PATH's service, or with NULL of the user's own, as JSON. The caller frees it with
 * free(). */
WFS_API char *wfs_status_json(const char *path, wfs_error *error);

#endif

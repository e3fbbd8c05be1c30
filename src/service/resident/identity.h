/* What decides a layout's bytes: its ranges and decoders, and the version of each source.
 *
 * It is kept whole rather than hashed, since a collision would hand out another model. Only
 * remote files that a client could not cache, whose stamps no other shares, go by their SHA-256. */
#pragma once

#include "base/text.h"
#include "layout/transfer.h"

/* Where there are watches, they say whether a file was written, and the ctime is not asked: a chmod
 * moves that, and a store through a mapping may not. */
typedef struct wfs_source_age {
    uint64_t changed;
    wfs_watch *watch;
} wfs_source_age;

/* Zero may be cleared. */
typedef struct wfs_identity {
    wfs_text key; /* all but the sources' ctimes */
    wfs_source_age *ages;
    size_t age_count;
} wfs_identity;

/* Each fills an empty IDENTITY, and reads only what it has to hash. PROGRESS may be NULL. */
int wfs_identity_of(wfs_identity *identity, const wfs_layout *layout,
                    const wfs_progress_hook *progress, wfs_error *error);
int wfs_identity_copy(wfs_identity *identity, const wfs_identity *original, wfs_error *error);
void wfs_identity_clear(wfs_identity *identity);
bool wfs_identity_equal(const wfs_identity *a, const wfs_identity *b);
/* Whether OLD is of the same files as PRESENT, at a ctime that nobody will ask for again. */
bool wfs_identity_is_outdated(const wfs_identity *old, const wfs_identity *present);

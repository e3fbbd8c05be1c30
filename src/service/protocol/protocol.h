/* What a client says to a service, on its SOCK_SEQPACKET socket.
 *
 * The client sends a request, and a wfs_lease_reply accepts or refuses it. The layout follows, if
 * there is one. Reports come back until the final one, which for WFS_ASK_ATTACH carries the copy's
 * descriptor and makes the connection a lease. Hanging up ends the wait, and the load goes on.
 *
 * A claim goes on in steps, each of which has a final report. The first report's `total` is the
 * size of the published copy, or 0 for the one who is to build it. Each step then gets the next
 * chunk's descriptor, and the last step that of the note. A builder that hangs up drops the copy.
 *
 * A mount asks on behalf of the callers of its ioctls, to whom FUSE can pass no descriptor. It gets
 * a token, which the caller trades on the socket, or a ticket, with which the caller makes a claim.
 * Its own service takes those requests as calls, and the user's service over the socket. */
#pragma once

#include <limits.h>

#include <weightfs/resident.h>

#include "backend/backend.h"
#include "backend/report.h"

/* It changes with anything that is sent, the meaning of a decoder included. The socket's name and
 * a request's size do not, so that each release finds the others, and is told of the difference. */
#define WFS_PROTOCOL 4
#define WFS_SERVICE_SOCKET "service-1.sock"
_Static_assert(sizeof(wfs_range) == 32 && sizeof(wfs_decoder) == 224 &&
                   sizeof(wfs_operand) == 384 && WFS_DECODER_KINDS == 7 && WFS_DTYPE_COUNT == 51,
               "what is sent has changed, so the protocol's number must");

/* With this and the socket's path, `weightfs` returns once a service listens there. That service
 * ends when it has held nothing for a while. */
#define WFS_ON_DEMAND_ARGUMENT "--serve-on-demand"

typedef enum wfs_ask {
    WFS_ASK_ATTACH = 1,
    WFS_ASK_KEEP,
    WFS_ASK_EVICT,
    WFS_ASK_STATUS, /* the final report carries a descriptor of the JSON */
    WFS_ASK_CLAIM,
    WFS_ASK_TOKEN,  /* as WFS_ASK_ATTACH, but the final report has a token for the lease */
    WFS_ASK_TICKET, /* holds the layout and its label for one claim; answered with a token too */
    /* Loads a copy that somebody is likely to attach. The final report comes once somebody has, or
     * once there is no such copy. Hanging up before that drops it. */
    WFS_ASK_AHEAD,
} wfs_ask;

/* Beside WFS_IOC_EVICT_ALL and WFS_IOC_EVICT_SPARE_KEPT: no layout follows. */
#define WFS_ASK_BY_NAME 0x100u
/* Of a claim: `ticket` stands for the layout and the label, and no layout follows. */
#define WFS_ASK_WITH_TICKET 0x200u
/* The sender is a mount. Its wfs_counters come before the layout, in a memfd on which it
 * holds a lock for as long as it runs. Its status is a wfs_service_state, and then the JSON of the
 * copies that have a name of that mount's. */
#define WFS_ASK_AS_MOUNT 0x400u

/* Makes WFS_IOC_ATTACH grant a ticket. Only the library and the daemon of one protocol share it. */
#define WFS_IOC_ATTACH_TICKET 0x80000000u

/* What a service has done. The user's service also adds its work for a mount to a set that the
 * mount owns, which thus outlasts the service. */
typedef struct wfs_counters {
    _Atomic uint64_t loads;
    _Atomic uint64_t loaded_bytes;
    _Atomic uint64_t load_microseconds;
    _Atomic uint64_t evictions;
    wfs_traffic traffic; /* to GPUs */
    _Atomic uint64_t errors;
    _Atomic uint64_t reads; /* this and the rest: of a mount */
    _Atomic uint64_t read_bytes;
    _Atomic uint64_t gpu_copies;
} wfs_counters;

static inline void wfs_counters_add(wfs_counters *sum, const wfs_counters *more)
{
    sum->loads += more->loads;
    sum->loaded_bytes += more->loaded_bytes;
    sum->load_microseconds += more->load_microseconds;
    sum->evictions += more->evictions;
    wfs_traffic_add(&sum->traffic, &more->traffic);
    sum->errors += more->errors;
    sum->reads += more->reads;
    sum->read_bytes += more->read_bytes;
    sum->gpu_copies += more->gpu_copies;
}

/* The volume of a mount that uses the user's service is even, and that of any other path odd. */
static inline bool wfs_is_mount_volume(uint64_t volume)
{
    return volume != 0 && volume % 2 == 0;
}

typedef struct wfs_service_request {
    uint32_t protocol;
    uint32_t ask;
    uint32_t flags; /* WFS_ASK_ and WFS_IOC_EVICT_ bits */
    uint32_t node;
    wfs_device device;
    uint64_t version;  /* this, the volume and the name only label the copy */
    uint64_t volume;   /* in which the name lies; in an eviction, 0 for any */
    uint64_t claimant; /* of a claim: a number that only the calling thread has */
    char name[PATH_MAX + 216];
    /* Of a claim: a hash of the tensors' names, dtypes and shapes, and of the metadata. What is
     * built depends on those, and an edit or an index can change them and leave the layout as it
     * is. */
    uint64_t description;
    uint8_t ticket[WFS_TOKEN_SIZE];
    char key[WFS_MAX_KEY + 33]; /* of a claim, with room for what the library adds */
} wfs_service_request;
_Static_assert(sizeof(wfs_service_request) == 4688, "other releases know a request by its size");

static inline bool wfs_asks_for_copy(const wfs_service_request *request)
{
    return request->ask != WFS_ASK_EVICT && request->ask != WFS_ASK_STATUS;
}

typedef struct wfs_claim_step {
    uint64_t is_last; /* a builder's comes with its note, in a sealed memfd */
    uint64_t total;   /* in a builder's first, the size of the copy */
} wfs_claim_step;

typedef struct wfs_device_state {
    wfs_device device;
    struct wfs_ioc_memory use;
    uint64_t staging;
    uint64_t worker; /* its pid, or 0 */
} wfs_device_state;

/* The figures of a status. */
typedef struct wfs_service_state {
    uint64_t pid;
    uint64_t resident;
    uint64_t leases;
    uint64_t device_count;
    wfs_device_state devices[1 + WFS_MAX_GPUS]; /* the host is the first */
} wfs_service_state;

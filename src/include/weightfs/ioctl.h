/* The ioctls of a weightfs mount.
 *
 * Zero a struct before filling it. A failure returns -1 with errno and leaves a message in
 * header.message. Unknown flags and reserved fields that are not zero give EINVAL. Structs grow
 * only at the end: the daemon accepts a larger one whose tail is zero. */
#ifndef WEIGHTFS_IOCTL_H
#define WEIGHTFS_IOCTL_H

#include <linux/ioctl.h>
#include <stdint.h>

/* This never changes. What a later daemon can do besides shows in wfs_ioc_info.features. */
#define WFS_ABI_VERSION 1
#define WFS_FEATURE_OMISSIONS 1u /* WFS_DESCRIBE_OMISSIONS */
/* No option of the mount concerns copies, so a client that can read SOURCE may as well make its
 * own. */
#define WFS_FEATURE_PLAIN_COPIES 2u
#define WFS_FEATURE_EXTENTS 4u    /* WFS_IOC_EXTENT */
#define WFS_FEATURE_PUBLISHING 8u /* its service takes wfs_claim_copy */

#define WFS_MAX_RANK 32

struct wfs_ioc_header {
    uint32_t flags;
    uint32_t reserved;
    /* The checkpoint's version, from WFS_IOC_INFO; any other gives ESTALE. A request on a tensor,
     * and one that concerns no checkpoint, may leave it 0. */
    uint64_t version;
    char message[1024]; /* out */
};

enum {
    WFS_DEVICE_ANY = 0,
    WFS_DEVICE_CPU = 1,
    WFS_DEVICE_CUDA = 2,
};

struct wfs_ioc_device {
    uint32_t type;
    uint32_t reserved;
    uint8_t uuid[16]; /* of a GPU, from cuDeviceGetUuid: ordinals differ between processes */
};

/* On a tensor file or a checkpoint's directory under tensors/. Everything is output, the version
 * included. On any file of a mount, abi and features are set even when the request fails. */
enum {
    WFS_KIND_TENSOR = 1,
    WFS_KIND_CHECKPOINT = 2,
};

struct wfs_ioc_info {
    struct wfs_ioc_header header;
    uint32_t abi;
    uint32_t kind;
    uint64_t size;  /* of the tensor, or of the checkpoint's layout */
    uint64_t count; /* tensors in the checkpoint */
    uint64_t index; /* this and the rest: of a tensor only */
    uint64_t layout_offset;
    uint64_t rank;
    uint64_t shape[WFS_MAX_RANK];
    char dtype[64];
    uint64_t reserved[3];
    uint64_t features; /* WFS_FEATURE_ bits; ignore those that you do not know */
};

/* On a tensor file or a checkpoint's directory: copies pieces into the caller's GPU memory. */
#define WFS_COPY_MAX_BUFFERS 64
#define WFS_COPY_MAX_PIECES 256
/* In place of a tensor's index: what the descriptor names, which is the tensor itself on a tensor
 * file (where nothing else is allowed) and the whole layout on a checkpoint. */
#define WFS_COPY_THIS UINT32_MAX

struct wfs_ioc_buffer {
    uint8_t handle[64]; /* from cuIpcGetMemHandle */
};

struct wfs_ioc_piece {
    uint32_t tensor;
    uint32_t buffer;
    uint64_t offset; /* in the tensor or the layout */
    uint64_t length;
    uint64_t to; /* from the start of the buffer's allocation */
};

struct wfs_ioc_gpu_copy {
    struct wfs_ioc_header header;
    struct wfs_ioc_device device;
    uint32_t buffer_count;
    uint32_t piece_count;
    /* In and out: the bytes that have arrived, counted through the pieces in order. After EINTR,
     * send the same struct again to go on. */
    uint64_t done;
    uint32_t slice_ms; /* if not 0, return with EINTR after about this long */
    uint32_t reserved[7];
    struct wfs_ioc_buffer buffers[WFS_COPY_MAX_BUFFERS];
    struct wfs_ioc_piece pieces[WFS_COPY_MAX_PIECES];
};

/* On a checkpoint's directory: makes it resident, and grants a token for a lease. After EINTR the
 * load goes on; send the request again to wait for it. */
#define WFS_IOC_ATTACH_KEEP 1u /* grant no token, and keep the copy until it is evicted */
#define WFS_TOKEN_SIZE 16

struct wfs_ioc_attach {
    struct wfs_ioc_header header;
    struct wfs_ioc_device device;
    uint32_t node;                 /* the caller's NUMA node */
    uint32_t slice_ms;             /* if not 0, return with EINTR after about this long */
    uint64_t done;                 /* out: bytes loaded */
    uint64_t total;                /* out: bytes to load */
    uint64_t size;                 /* out: bytes to map */
    uint8_t token[WFS_TOKEN_SIZE]; /* out */
    char socket[1024];             /* out */
    uint64_t reserved[4];
};

/* Send the token as one packet to the SOCK_SEQPACKET socket. This comes back, with the copy's
 * descriptor in SCM_RIGHTS if error is 0. The lease lasts until the connection is closed. */
struct wfs_lease_reply {
    uint32_t error; /* an errno value */
    uint32_t reserved;
    char message[248];
};

/* On a checkpoint's directory: drops its resident copies. EBUSY if a process holds one. */
#define WFS_IOC_EVICT_ALL 1u        /* on any file of the mount: every copy that nobody holds */
#define WFS_IOC_EVICT_SPARE_KEPT 2u /* leave what WFS_IOC_ATTACH_KEEP keeps */

struct wfs_ioc_evict {
    struct wfs_ioc_header header;
    struct wfs_ioc_device device;
    uint64_t freed; /* out: bytes */
    uint64_t reserved[4];
};

/* On a directory of a view: the same for checkpoints that can no longer be opened. Drops the copies
 * of every checkpoint that was at or below the name; ENOENT if there are none. */
struct wfs_ioc_evict_name {
    struct wfs_ioc_evict evict; /* without WFS_IOC_EVICT_ALL */
    char name[4096];            /* relative to the directory; may be empty */
};

/* On any file of the mount. Counters run from the time of mounting. */
struct wfs_ioc_memory {
    uint64_t limit;
    uint64_t active;   /* resident copies */
    uint64_t mapped;   /* pinned pages of source files */
    uint64_t headroom; /* UINT64_MAX where there is no such GPU */
};

struct wfs_ioc_stats {
    struct wfs_ioc_header header;
    struct wfs_ioc_device device; /* in: the GPU to report on, if any; this starts its worker */
    uint64_t reads;
    uint64_t read_bytes;
    uint64_t gpu_copies;
    uint64_t staged_bytes; /* sent to a GPU through pinned buffers */
    uint64_t mapped_bytes; /* sent to a GPU straight from the page cache */
    uint64_t kernel_bytes; /* the part of mapped_bytes that the copy kernel moved */
    uint64_t direct_bytes; /* the part of staged_bytes that was read with O_DIRECT */
    uint64_t loads;        /* resident copies made */
    uint64_t evictions;
    uint64_t errors;
    uint64_t resident; /* this and the next three: as of now */
    uint64_t leases;
    uint64_t workers;
    uint64_t staging; /* bytes of pinned buffers in the workers */
    struct wfs_ioc_memory host;
    struct wfs_ioc_memory gpu;
    uint64_t reserved[8];
};

/* Reads a document of any length, a page at a time. Offset 0 takes a snapshot for this descriptor,
 * from which later offsets are served. */
enum {
    WFS_DESCRIBE_STATUS = 1,  /* any file: the JSON of `weightfsctl status --json` */
    WFS_DESCRIBE_META = 2,    /* a checkpoint: its JSON under meta/ */
    WFS_DESCRIBE_TENSORS = 3, /* a checkpoint: a wfs_ioc_tensor record for each tensor */
    WFS_DESCRIBE_SOURCE = 4,  /* a checkpoint: the path of its index or first file */
    /* Any file: the path under tensors/ of the checkpoint that it belongs to or, for a directory,
     * holds; of the directory itself if it holds none. Relative to the directory, or to the file's
     * parent. */
    WFS_DESCRIBE_LOCATION = 5,
    /* A checkpoint: the warnings about tensor data that is not served, each ended by a NUL. */
    WFS_DESCRIBE_OMISSIONS = 6,
};

struct wfs_ioc_describe {
    struct wfs_ioc_header header;
    uint32_t subject;
    uint32_t length; /* out: bytes in data */
    uint64_t offset;
    uint64_t total; /* out: bytes in the document */
    uint64_t reserved[2];
    uint8_t data[14336];
};

/* Followed by the shape, then the name, the file name and the dtype, each with a NUL after it. */
struct wfs_ioc_tensor {
    uint32_t record_size; /* to the next record; a multiple of 8 */
    uint32_t name_length;
    uint16_t file_length;
    uint16_t dtype_length;
    uint32_t rank;
    uint64_t size;
    uint64_t layout_offset;
};

#define WFS_IOC_EXTENT_PACKED 1u /* the caller can decode X.packed, so name such a source too */

/* On any regular file: where the run of bytes that holds `offset` is stored. */
struct wfs_ioc_extent {
    struct wfs_ioc_header header;
    uint64_t offset; /* in; out: the start of the run. The rest is output too */
    uint64_t length; /* 0 at the end of the file */
    uint64_t source_offset;
    /* The source has those bytes for as long as stat gives these for it, the last two as mtime. */
    uint64_t source_device;
    uint64_t source_inode;
    uint64_t source_size;
    int64_t source_seconds;
    int64_t source_nanoseconds;
    uint64_t original_size; /* if the source is packed; source_offset then counts in its original */
    uint64_t reserved[3];
    char source[4096]; /* its path; empty where the mount makes the bytes, or decodes them */
};

#define WFS_IOC_MAGIC 0xBF
#define WFS_IOC_INFO _IOWR(WFS_IOC_MAGIC, 1, struct wfs_ioc_info)
#define WFS_IOC_GPU_COPY _IOWR(WFS_IOC_MAGIC, 2, struct wfs_ioc_gpu_copy)
#define WFS_IOC_ATTACH _IOWR(WFS_IOC_MAGIC, 3, struct wfs_ioc_attach)
#define WFS_IOC_EVICT _IOWR(WFS_IOC_MAGIC, 4, struct wfs_ioc_evict)
#define WFS_IOC_STATS _IOWR(WFS_IOC_MAGIC, 5, struct wfs_ioc_stats)
#define WFS_IOC_DESCRIBE _IOWR(WFS_IOC_MAGIC, 6, struct wfs_ioc_describe)
#define WFS_IOC_EVICT_NAME _IOWR(WFS_IOC_MAGIC, 7, struct wfs_ioc_evict_name)
#define WFS_IOC_EXTENT _IOWR(WFS_IOC_MAGIC, 8, struct wfs_ioc_extent)

#endif

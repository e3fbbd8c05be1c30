/* One ioctl on its way from the kernel to a handler and back. */
#pragma once

#include "fs/kernel/operations.h"

typedef struct wfs_call {
    wfs_request request;
    wfs_mount *mount;
    wfs_handle *handle;
    const struct wfs_command *command;
    double deadline; /* after which long work returns with EINTR; 0 for none */
    /* The failure only tells a client what kind of file this is, so it counts as no error. */
    bool is_answer;
    size_t size;
    union {
        struct wfs_ioc_header header;
        struct wfs_ioc_info info;
        struct wfs_ioc_gpu_copy copy;
        struct wfs_ioc_attach attach;
        struct wfs_ioc_evict evict;
        struct wfs_ioc_evict_name evict_name;
        struct wfs_ioc_stats stats;
        struct wfs_ioc_describe describe;
        struct wfs_ioc_extent extent;
        char bytes[1 << _IOC_SIZEBITS];
    };
} wfs_call;

/* The handlers. The header's flags and the struct's size have been checked. */
int wfs_call_info(wfs_call *call, wfs_error *error);
int wfs_call_describe(wfs_call *call, wfs_error *error);
int wfs_call_extent(wfs_call *call, wfs_error *error);
int wfs_call_stats(wfs_call *call, wfs_error *error);
int wfs_call_gpu_copy(wfs_call *call, wfs_error *error);
int wfs_call_attach(wfs_call *call, wfs_error *error);
int wfs_call_evict(wfs_call *call, wfs_error *error);
int wfs_call_evict_name(wfs_call *call, wfs_error *error);

/* Points MANIFEST at the checkpoint that the call was made on, having checked the version. */
int wfs_call_manifest(const wfs_call *call, bool tensor_will_do, const wfs_manifest **manifest,
                      wfs_error *error);
/* Whether the caller is root or the mounting user. */
bool wfs_call_is_owner(const wfs_call *call);
/* Checks that DEVICE is well formed, and that the caller may use it. */
int wfs_call_check_device(const wfs_call *call, const wfs_device *device, wfs_error *error);
/* Stops work when the caller is interrupted, SLICE_MS have passed, or the daemon is ending. */
wfs_progress_hook wfs_call_progress(wfs_call *call, uint32_t slice_ms);

/* The JSON of WFS_DESCRIBE_STATUS. */
void wfs_status_describe(wfs_mount *mount, bool with_names, wfs_text *out);

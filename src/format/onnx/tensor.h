/* An ONNX tensor: its type, and the three places where its data may be. */
#pragma once

#include "format/files/index.h"
#include "format/io/protobuf.h"

/* A model is gone through twice: for the files that it names, and then for its tensors. */
typedef struct wfs_onnx {
    wfs_protobuf file;
    wfs_index *companions; /* the first time; else NULL */
    wfs_text name;         /* of the next tensor */
    wfs_naming naming;
    wfs_whole part_of;
    uint64_t name_bytes;
    wfs_text key;
    wfs_text value;
    wfs_text location;
} wfs_onnx;

/* The occurrences of a repeated field. Zero has none. */
typedef struct wfs_onnx_run {
    wfs_field first;
    uint64_t end;
    uint64_t count;
    bool is_scattered; /* they do not follow one another in one form */
} wfs_onnx_run;

void wfs_onnx_run_add(wfs_onnx_run *run, const wfs_field *field);

/* The strings of a key and a value, into `key` and `value`. */
int wfs_onnx_read_pair(wfs_onnx *onnx, const wfs_field *pair, size_t limit);
/* Replaces `name` with that of the TensorProto in MESSAGE. */
int wfs_onnx_read_name(wfs_onnx *onnx, const wfs_field *message);

/* Each adds a tensor called `name`, or leaves it out: a TensorProto; an attribute's floats or
 * integers, as a vector or, if IS_SCALAR, one of them. */
int wfs_onnx_add_tensor(wfs_onnx *onnx, const wfs_field *message);
int wfs_onnx_add_numbers(wfs_onnx *onnx, const wfs_onnx_run *run, wfs_dtype dtype, bool is_scalar);
int wfs_onnx_leave_out(wfs_onnx *onnx, const char *reason);
#define WFS_ONNX_STRINGS "strings have no fixed size"

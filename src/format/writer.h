/* The formats that a checkpoint can be written in: each makes a layout of a run of its tensors. */
#pragma once

#include "base/slice.h"
#include "format/manifest.h"

/* COUNT tensors from number FIRST on, as file number NUMBER of TOTAL, from 0. */
typedef struct wfs_span {
    size_t first;
    size_t count;
    size_t number;
    size_t total;
    uint64_t *offsets; /* unless NULL, gets where each starts in the file, at its own number */
} wfs_span;

typedef struct wfs_writer {
    const char *title;
    bool (*has_dtype)(const wfs_manifest_tensor *stored);
    /* Why it cannot hold a tensor of this name, or a value of metadata; else NULL. */
    const char *(*refuses_name)(wfs_slice name);
    const char *(*refuses_metadatum)(const wfs_metadatum *datum);
    /* The manifest has nothing that those refuse. Fails if the format's readers would. */
    int (*layout)(const wfs_manifest *manifest, wfs_span span, wfs_layout *layout,
                  wfs_error *error);
    /* The index of files called NAMES. NULL if they need none. */
    void (*index)(wfs_text *out, const wfs_manifest *manifest, const wfs_span *spans,
                  const char *const *names);
} wfs_writer;

extern const wfs_writer wfs_safetensors_writer;
extern const wfs_writer wfs_gguf_writer;

/* By the extension of NAME; NULL if that is neither's. */
const wfs_writer *wfs_writer_for(const char *name);
/* The same for the checkpoint that the file NAME derives. */
const wfs_writer *wfs_writer_for_derivation(const char *name);
/* Fails with a message that starts with "tensor". */
int wfs_writer_check(const wfs_writer *writer, const wfs_manifest_tensor *stored, wfs_error *error);

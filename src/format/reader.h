/* The formats. A file's name only nominates it; its content picks the reader. */
#pragma once

#include "format/builder.h"

/* The start of a file: all of it, if it is shorter than `bytes`. */
typedef struct wfs_head {
    unsigned char bytes[4096];
    size_t length;
} wfs_head;

typedef struct wfs_reader {
    const char *format;
    bool (*recognises)(const wfs_head *head);
    /* Describes the tensors of builder->source, in the order of their data. */
    int (*read)(wfs_builder *builder, wfs_error *error);
} wfs_reader;

extern const wfs_reader wfs_safetensors_reader;
extern const wfs_reader wfs_gguf_reader;
extern const wfs_reader wfs_torch_reader;
extern const wfs_reader wfs_numpy_reader;

int wfs_head_read(wfs_source *source, wfs_head *head, wfs_error *error);
bool wfs_head_starts(const wfs_head *head, const char *magic, size_t length);
/* NULL if no reader recognises the content. */
const wfs_reader *wfs_reader_for(const wfs_head *head);
/* What a failed download looks like and what to do about it; NULL if this is not one. */
const char *wfs_head_diagnose(const wfs_head *head);
/* Empty, or nothing but zeros. */
bool wfs_head_is_blank(const wfs_head *head);

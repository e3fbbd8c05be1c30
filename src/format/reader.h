/* The formats. A file's name only nominates it; its content picks the reader. */
#pragma once

#include "format/builder.h"
#include "format/files/index.h"
#include "format/io/head.h"

/* How much a file's content speaks for its being a checkpoint, where its name leaves that open.
 *
 * Exports and side files often lie beside a model. So a directory stands for a secondary checkpoint
 * only if there is no primary one in it or below it. */
typedef enum wfs_claim {
    WFS_CLAIM_NONE,
    WFS_CLAIM_SECONDARY,
    WFS_CLAIM_PRIMARY,
} wfs_claim;

typedef int wfs_companion_lister(wfs_source *source, const wfs_scope *scope, wfs_index *companions,
                                 wfs_error *error);

typedef struct wfs_reader {
    const char *format;
    bool (*recognises)(const wfs_head *head); /* NULL for the one that is known by its name */
    /* Describes the tensors of builder->source, in the order of their data. */
    int (*read)(wfs_builder *builder, wfs_error *error);
    /* Of a file that it recognises. NULL if each is primary. */
    wfs_claim (*claims)(const wfs_head *head);
    /* Adds the other files that hold its data, which have to be known before it is read, since they
     * share in its version and its rights. NULL if there never are any, and for a derivation, whose
     * files it takes discovery to find. */
    wfs_companion_lister *list_companions;
} wfs_reader;

extern const wfs_reader wfs_safetensors_reader;
extern const wfs_reader wfs_gguf_reader;
extern const wfs_reader wfs_torch_reader;
extern const wfs_reader wfs_distributed_reader;
extern const wfs_reader wfs_derived_reader;
extern const wfs_reader wfs_numpy_reader;
extern const wfs_reader wfs_onnx_reader;

/* NULL if no reader recognises the content. */
const wfs_reader *wfs_reader_for(const wfs_head *head);
/* The same for the file PATH, which a derivation is known by. */
const wfs_reader *wfs_reader_of(const char *path, const wfs_head *head);
wfs_claim wfs_head_claim(const wfs_head *head);

/* A parsed checkpoint: which tensors it holds and where their bytes are.
 *
 * A manifest is immutable and reference-counted, so any thread reads it without a lock. It owns
 * everything that its members point to. */
#pragma once

#include <weightfs/checkpoint.h>
#include <weightfs/ioctl.h>

#include "base/hash.h"
#include "base/pool.h"
#include "base/text.h"
#include "decode/dtype.h"
#include "layout/transfer.h"

#define WFS_MAX_DTYPE_NAME 63

/* Where two tensors of a file meet in one name, the later kind gives way. */
typedef enum wfs_naming {
    WFS_NAME_GIVEN,
    WFS_NAME_JOINED, /* from the keys that lead to it */
    WFS_NAME_INNER,  /* the same, for what lies inside another tensor or is not the format's own */
} wfs_naming;

/* A tensor that the format's own library shows as one thing may be stored as several. */
typedef enum wfs_whole {
    WFS_WHOLE_ITSELF,
    WFS_WHOLE_QUANTISED,
    WFS_WHOLE_SPARSE,
    WFS_WHOLE_NESTED,
    WFS_WHOLE_MASKED,
    WFS_WHOLE_SUBCLASS,
    WFS_WHOLE_SHARDED,
} wfs_whole;

/* The word for it under meta/; NULL for WFS_WHOLE_ITSELF. */
const char *wfs_whole_name(wfs_whole whole);

typedef struct wfs_manifest_tensor {
    wfs_tensor info;  /* as the library shows it */
    const char *file; /* its name under tensors/ */
    /* NULL for a plain copy. One with an operation is the start of a wfs_composite. */
    const wfs_decoder *decoder;
    uint64_t source_offset; /* of a plain copy; else just its place in the order of data */
    uint32_t source;
    uint16_t dtype;       /* a wfs_dtype */
    uint8_t naming : 2;   /* a wfs_naming */
    uint8_t part_of : 3;  /* a wfs_whole */
    bool numpy_dtype : 1; /* its dtype is NumPy's own name for a type that we have no name for */
    bool in_subtree : 1;
    bool is_undecoded : 1; /* its numbers are the codes of a scheme that is not understood */
} wfs_manifest_tensor;

/* Where some bytes come from: a tensor's, whose members mean the same, or an operand's. */
typedef struct wfs_data {
    const wfs_decoder *decoder;
    uint64_t source_offset;
    uint32_t source;
    uint64_t size;
    union {
        uint64_t at;
        double weight;
    };
    const wfs_strides *place; /* NULL if its bytes follow one another in the whole */
} wfs_data;

typedef struct wfs_composite {
    wfs_decoder decoder;
    bool is_consecutive; /* each part starts where the one before it ends */
    wfs_data parts[];
} wfs_composite;

static inline bool wfs_is_composite(const wfs_decoder *decoder)
{
    return decoder && wfs_decoder_has_operands(decoder);
}

/* With its parts, if it has any. */
static inline size_t wfs_decoder_size(const wfs_decoder *decoder)
{
    if (!wfs_is_composite(decoder))
        return sizeof(*decoder);
    return sizeof(wfs_composite) + decoder->operation.operand_count * sizeof(wfs_data);
}

/* Has DECODER, which may start a composite, read its bytes as DTYPE and give float32. */
static inline void wfs_decoder_make_widen(wfs_decoder *decoder, wfs_dtype dtype)
{
    if (wfs_is_composite(decoder))
        ((wfs_composite *)decoder)->is_consecutive = false;
    decoder->dtype = (uint16_t)dtype;
    decoder->unit = wfs_dtype_describe(dtype)->block_bytes;
    decoder->stages |= WFS_STAGE_WIDEN;
}

static inline wfs_data wfs_data_of(const wfs_manifest_tensor *stored)
{
    return (wfs_data){stored->decoder, stored->source_offset, stored->source, stored->info.size};
}

/* Values that are multiplied by a float32 in another tensor, as llama.cpp does with X.scale or
 * X.weight.scale. It fits if it has one for the whole tensor, or one for each expert. */
bool wfs_factor_fits(const wfs_manifest_tensor *values, const wfs_manifest_tensor *factor);
wfs_scaling wfs_factor_scaling(const wfs_manifest_tensor *values,
                               const wfs_manifest_tensor *factor);

/* A value's type in the GGUF that it is from, and where that has the type and then the value. */
typedef struct wfs_typed_value {
    bool is_typed;
    uint8_t type;
    uint8_t element; /* of an array */
    uint32_t source;
    uint32_t offset;
    uint32_t length; /* 0 if those bytes are not this value as a little-endian file has it */
} wfs_typed_value;

typedef struct wfs_metadatum {
    const char *key;
    size_t key_length;
    const char *json; /* the value, as valid JSON without control characters */
    wfs_typed_value typed;
} wfs_metadatum;

/* What an edit's tensor is in the checkpoint that stores it. */
typedef struct wfs_origin {
    const struct wfs_manifest *manifest;
    const wfs_manifest_tensor *tensor;
    bool is_dequantised; /* since then */
} wfs_origin;

typedef struct wfs_manifest {
    wfs_refs refs;
    const char *format;
    uint64_t version;
    uint64_t layout_size;
    bool irregular;      /* served, but the format's reference reader would refuse it */
    bool training_state; /* an optimizer's, by its content */
    bool is_derived;
    bool widens_alone;     /* even NVFP4 is widened without the scale beside it */
    bool has_lost_tensors; /* some that have a name in the file are left out */
    const char *subtree;   /* the one key at the top of a pickle that holds the model, or NULL */
    wfs_manifest_tensor *tensors; /* shard by shard, each in the order of its data */
    size_t tensor_count;
    wfs_source **sources; /* the shards, then their companions */
    size_t source_count;
    size_t shard_count;
    wfs_source *index; /* or NULL */
    wfs_metadatum *metadata;
    size_t metadata_count;
    char **warnings;
    size_t warning_count;
    char **omissions; /* the warnings that are about tensor data which is not served */
    size_t omission_count;
    struct wfs_manifest **inputs; /* that an edit is made from; or a difference's base */
    size_t input_count;
    wfs_origin *origins; /* of each of an edit's tensors; else NULL */
    wfs_manifest_tensor
        original; /* all the bytes that the last shard stands for, if it is a difference */
    wfs_table by_name;
    wfs_table by_file; /* need not hold a file name that is the tensor's name itself */
    wfs_pool pool;
} wfs_manifest;

wfs_manifest *wfs_manifest_new(uint64_t version);
wfs_manifest *wfs_manifest_ref(wfs_manifest *manifest);
void wfs_manifest_unref(wfs_manifest *manifest);
WFS_DEFINE_AUTOPTR(wfs_manifest, wfs_manifest_unref)

/* The tensor that has this name under tensors/, or WFS_ABSENT. */
uint32_t wfs_manifest_find_file(const wfs_manifest *manifest, const char *file, size_t length);
/* -ESTALE unless every path of the manifest still names the version that was parsed. */
int wfs_manifest_check_paths(const wfs_manifest *manifest, wfs_error *error);

/* Appends LENGTH bytes from OFFSET in STORED to LAYOUT, at AT. */
int wfs_manifest_place(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                       uint64_t offset, uint64_t length, wfs_layout *layout, uint64_t at,
                       wfs_error *error);
/* The same for all of STORED as float32, at the end of LAYOUT. Its dtype is one that widens.
 * NVFP4 is multiplied by the tensor that holds its second scale, if there is one, so STORED is
 * then the manifest's own and no copy. */
int wfs_manifest_place_widened(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                               wfs_layout *layout, wfs_error *error);
uint64_t wfs_widened_size(const wfs_manifest_tensor *stored);
/* Whether the bytes lie inside tensor number TENSOR, or inside WFS_LAYOUT. */
int wfs_manifest_check_piece(const wfs_manifest *manifest, uint64_t tensor, uint64_t offset,
                             uint64_t length, wfs_error *error);
/* Appends those bytes to the end of LAYOUT. */
int wfs_manifest_add_piece(const wfs_manifest *manifest, uint64_t tensor, uint64_t offset,
                           uint64_t length, wfs_layout *layout, wfs_error *error);
/* The same for a transfer, in which PIECE goes to its address, in the allocation BUFFER. */
int wfs_manifest_send_piece(const wfs_manifest *manifest, const wfs_piece *piece, uint64_t buffer,
                            wfs_transfer *transfer, wfs_error *error);
/* The layout of a resident copy. */
int wfs_manifest_whole(const wfs_manifest *manifest, wfs_layout *layout, wfs_error *error);

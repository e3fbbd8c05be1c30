#include "format/gguf/usable.h"

#include "base/slice.h"
#include "format/gguf/types.h"

/* ggml keeps a name in 64 bytes, with its NUL. */
#define MAX_NAME 63
#define MAX_RANK 4

static wfs_slice name_of(const wfs_manifest_tensor *stored)
{
    return (wfs_slice){stored->info.name, stored->info.name_length};
}

static bool has_part(const wfs_manifest_tensor *stored, const char *const *parts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strstr(stored->info.name, parts[i]))
            return true;
    return false;
}

static bool is_vector(const wfs_manifest_tensor *stored)
{
    size_t long_axes = 0;
    for (size_t axis = 0; axis < stored->info.rank; axis++)
        long_axes += stored->info.shape[axis] > 1;
    return long_axes < 2;
}

/* Other programs read GGUF too, with other names and other needs. */
static bool is_llama_s(const wfs_manifest_tensor *stored)
{
    static const char *const parts[] = {"blk.", "output_norm.", "token_embd", "rope_f"};
    return has_part(stored, parts, WFS_COUNT(parts));
}

/* ggml multiplies matrices of any type, but what works element by element takes only F32. */
static bool needs_float32(const wfs_manifest_tensor *stored)
{
    static const char *const parts[] = {"_norm.weight",   "ssm_conv1d",    "shortconv.conv.",
                                        "time_mix_first", "time_mix_lerp", "token_types."};
    wfs_slice name = name_of(stored);
    bool is_weight = wfs_slice_ends(name, ".weight") || wfs_slice_ends(name, ".lora_a") ||
                     wfs_slice_ends(name, ".lora_b");
    return is_vector(stored) || has_part(stored, parts, WFS_COUNT(parts)) ||
           (is_llama_s(stored) && !is_weight);
}

bool wfs_gguf_keeps_float32(const wfs_manifest_tensor *stored)
{
    /* These are small, and rounding them costs accuracy. */
    static const char *const parts[] = {
        "ffn_gate_inp.",      "position_embd.",     "time_mix_w1.",  "time_mix_w2.",
        "time_mix_decay_w1.", "time_mix_decay_w2.", "indexer.proj.", "_coef."};
    return needs_float32(stored) || has_part(stored, parts, WFS_COUNT(parts));
}

/* Whoever wrote that GGUF knew its model better than these rules do. */
static bool has_type_from_gguf(const wfs_manifest *manifest, const wfs_manifest_tensor *stored)
{
    char magic[sizeof(WFS_GGUF_MAGIC) - 1];
    return !wfs_is_composite(stored->decoder) &&
           wfs_source_read(manifest->sources[stored->source], 0, magic, sizeof(magic), NULL) == 0 &&
           memcmp(magic, WFS_GGUF_MAGIC, sizeof(magic)) == 0;
}

static int check_tensor(const wfs_manifest *manifest, const wfs_manifest_tensor *stored,
                        wfs_error *error)
{
    const wfs_tensor *info = &stored->info;
    if (strlen(info->name) < info->name_length)
        return wfs_fail(error, EIO,
                        "tensor %s: its name has a NUL, where llama.cpp cuts it; rename it",
                        info->name);
    if (info->name_length > MAX_NAME)
        return wfs_fail(error, EIO,
                        "tensor %.200s: its name has %zu bytes, and llama.cpp takes %d; rename it",
                        info->name, (size_t)info->name_length, MAX_NAME);
    if (info->rank > MAX_RANK)
        return wfs_fail(error, EIO, "tensor %s has %zu dimensions, and llama.cpp takes %d; drop it",
                        info->name, (size_t)info->rank, MAX_RANK);
    for (size_t axis = 0; axis + 1 < info->rank; axis++)
        if (!info->shape[axis])
            return wfs_fail(error, EIO,
                            "tensor %s has no rows, on which llama.cpp crashes; drop it",
                            info->name);
    bool is_half = stored->dtype == WFS_DTYPE_F16 || stored->dtype == WFS_DTYPE_BF16;
    bool is_unfit = stored->dtype == WFS_DTYPE_F64 || (is_half && needs_float32(stored));
    if (is_unfit && is_llama_s(stored) && !has_type_from_gguf(manifest, stored))
        return wfs_fail(error, EIO,
                        "tensor %s is %s, on which llama.cpp aborts; cast it to F32, or name the "
                        "edit X.gguf.derive.json, so that a wider pattern spares it",
                        info->name, info->dtype);
    return 0;
}

static int check_metadatum(const wfs_metadatum *datum, wfs_error *error)
{
    if (!datum->key_length)
        return wfs_fail(error, EIO,
                        "a metadata key is empty, which llama.cpp refuses; set it to null");
    if (datum->json[0] == '[' && datum->json[1 + strspn(datum->json + 1, " ")] == '[')
        return wfs_fail(
            error, EIO,
            "metadata key %s is a list of lists, which llama.cpp refuses; set it to null",
            datum->key);
    if (strcmp(datum->key, WFS_GGUF_ALIGNMENT_KEY) == 0 && datum->typed.is_typed &&
        datum->typed.type != WFS_GGUF_U32)
        return wfs_fail(error, EIO,
                        "metadata key %s is no UINT32, which llama.cpp needs; set it to null",
                        datum->key);
    return 0;
}

/* A matrix of importances belongs to no architecture. */
static bool says_what_it_is(const wfs_metadatum *datum)
{
    if (strcmp(datum->key, "general.architecture") == 0)
        return datum->json[0] == '"' && datum->json[1] != '"';
    return strcmp(datum->key, "general.type") == 0 && strcmp(datum->json, "\"imatrix\"") == 0;
}

int wfs_gguf_check_usable(const wfs_manifest *manifest, wfs_error *error)
{
    bool is_identified = false;
    for (size_t i = 0; i < manifest->metadata_count; i++) {
        WFS_TRY(check_metadatum(&manifest->metadata[i], error));
        is_identified |= says_what_it_is(&manifest->metadata[i]);
    }
    if (!is_identified)
        return wfs_fail(error, EIO,
                        "no metadata key general.architecture names its model, so llama.cpp would "
                        "refuse the GGUF; set that, or use llama.cpp's converter, which also "
                        "translates the names");
    for (size_t i = 0; i < manifest->tensor_count; i++)
        WFS_TRY(check_tensor(manifest, &manifest->tensors[i], error));
    return 0;
}

void wfs_type_shares_add(wfs_type_shares *shares, const wfs_manifest_tensor *stored)
{
    if (stored->dtype && !wfs_gguf_keeps_float32(stored))
        shares->elements[stored->dtype] += wfs_widened_size(stored) / sizeof(float);
}

wfs_dtype wfs_type_shares_main(const wfs_type_shares *shares)
{
    wfs_dtype most = WFS_DTYPE_UNKNOWN;
    size_t kinds = 0;
    for (wfs_dtype dtype = WFS_DTYPE_UNKNOWN; dtype < WFS_DTYPE_COUNT; dtype++) {
        kinds += shares->elements[dtype] > 0;
        if (shares->elements[dtype] > shares->elements[most])
            most = dtype;
    }
    return most == WFS_DTYPE_F32 && kinds > 1 ? WFS_DTYPE_UNKNOWN : most;
}

const char *wfs_gguf_file_type(wfs_dtype dtype)
{
    static const char *const types[WFS_DTYPE_COUNT] = {
        [WFS_DTYPE_F32] = "0", [WFS_DTYPE_F16] = "1", [WFS_DTYPE_BF16] = "32"};
    return types[dtype];
}

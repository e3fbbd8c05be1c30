#include "format/derived/schemes/methods.h"

#include "format/derived/among.h"

#define FOUR_BIT_FLOATS (WFS_KIND_MXFP4 | WFS_KIND_NVFP4)
#define INTEGERS (WFS_KIND_GPTQ | WFS_KIND_AWQ)

static bool is(const json_t *value, const char *words)
{
    return json_is_string(value) && wfs_is_among(wfs_slice_of(json_string_value(value)), words);
}

/* 0 unless VALUE is a whole number above that. */
static uint64_t whole(const json_t *value)
{
    double number = json_number_value(value);
    return number >= 1 && number < 0x1p53 && number == (double)(uint64_t)number ? (uint64_t)number
                                                                                : 0;
}

static bool add_block(wfs_claims *claims, wfs_block block)
{
    claims->lists_blocks = true;
    for (size_t i = 0; i < claims->block_count; i++)
        if (claims->blocks[i].rows == block.rows && claims->blocks[i].columns == block.columns)
            return true;
    if (claims->block_count == WFS_MAX_BLOCKS || !block.rows || !block.columns)
        return false;
    claims->blocks[claims->block_count++] = block;
    return true;
}

/* A pair of sizes, or the length of a group in a row. */
static bool note_block(wfs_claims *claims, const json_t *value)
{
    if (json_array_size(value) == 2)
        return add_block(
            claims, (wfs_block){whole(json_array_get(value, 0)), whole(json_array_get(value, 1))});
    bool is_whole_row = json_is_number(value) && json_number_value(value) <= 0;
    return add_block(claims, (wfs_block){1, is_whole_row ? UINT64_MAX : whole(value)});
}

static bool note_bits(wfs_claims *claims, const json_t *value)
{
    claims->bits |= 1U << wfs_min(whole(value), 31);
    return whole(value);
}

static bool note_symmetry(wfs_claims *claims, const json_t *value)
{
    claims->is_asymmetric |= json_is_false(value);
    return true;
}

static bool note_order(wfs_claims *claims, const json_t *value)
{
    claims->reorders_columns |= json_is_true(value);
    return true;
}

/* clang-format off */

/* DeepSeek's, Qwen's and those that transformers and vLLM write. */
static const wfs_setting excluded_layers[] = {
    {"modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules "
     "dequantize packed_modules_mapping"},
    {0},
};

static const wfs_setting quark_export[] = {
    {"kv_cache_group min_kv_scale weight_merge_groups"},
    {"weight_format", "real_quantized"},
    {"pack_method", "reorder order"},
    {0},
};

/* How AutoRound found the values. It adds these to every format that it exports. */
static const wfs_setting tuning[] = {
    {"provider autoround_version amp batch_size dataset iters lr minmax_lr nsamples seqlen "
     "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
     "gradient_accumulate_steps low_gpu_mem_usage train_bs n_samples scale_dtype "
     "quant_block_list to_quant_block_names block_name_to_quantize supported_types "
     "act_bits act_data_type act_dynamic act_sym act_group_size static_kv_* static_attention_*"},
    {.inner = excluded_layers},
};

static const wfs_setting fp8[] = {
    {"activation_scheme kv_cache_scheme kv_cache_quant_algo act_per_tensor weight_per_tensor"},
    {"fmt", "e4m3 e5m2 e4m3fn float8_e4m3fn float8_e5m2"},
    {"scale_fmt", "float ue8m0"},
    {"expert_dtype store_dtype", "fp8 fp4 mxfp4"},
    {"is_checkpoint_fp8_serialized", "true"},
    {"weight_block_size", .note = note_block},
    {"export", .inner = quark_export},
    {.inner = excluded_layers},
};

static const wfs_setting fbgemm[] = {
    {"activation_scale_ub"},
    {.inner = excluded_layers},
};

/* clang-format on */

static bool note_gptq_format(wfs_claims *claims, const json_t *value)
{
    claims->zeros |= is(value, "gptq_v2") ? WFS_ZEROS_AS_THEY_ARE : WFS_ZEROS_LESS_ONE;
    return true;
}

static bool note_data_type(wfs_claims *claims, const json_t *value)
{
    if (is(value, "int*"))
        claims->kinds |= INTEGERS;
    else if (is(value, "mx_fp*"))
        claims->kinds |= WFS_KIND_MXFP4 | WFS_KIND_FP8;
    else if (is(value, "nv_fp*"))
        claims->kinds |= WFS_KIND_NVFP4;
    else if (is(value, "fp fp8"))
        claims->kinds |= WFS_KIND_FP8;
    return true;
}

static bool note_packing(wfs_claims *claims, const json_t *value)
{
    bool is_less_one = is(value, "auto auto_round:auto_gptq auto_round:gptq");
    if (is_less_one || is(value, "auto_round auto_round:gptqmodel")) {
        claims->zeros |= is_less_one ? WFS_ZEROS_LESS_ONE : WFS_ZEROS_AS_THEY_ARE;
        claims->doubted_kinds |= WFS_KIND_AWQ;
    } else {
        claims->doubted_kinds |= is(value, "*awq") ? WFS_KIND_GPTQ : INTEGERS;
    }
    return true;
}

/* Before AutoRound wrote a packing_format, the backend implied it. */
static bool note_backend(wfs_claims *claims, const json_t *value)
{
    if (!is(value, "auto gptq:* auto_round:gptq:* *auto_gptq*"))
        claims->zeros |= WFS_ZEROS_BY_BACKEND;
    return true;
}

/* clang-format off */

static const wfs_setting groups[] = {
    {"bits w_bit wbits", .note = note_bits},
    {"group_size q_group_size", .note = note_block},
    {"sym", "true false", note_symmetry},
    {"data_type", "int int_sym int_asym mx_fp mx_fp4 mx_fp8 mx_fp_rceil nv_fp nv_fp4 fp fp8 "
                  "float fp16 bf16 float16 bfloat16", note_data_type},
    {.inner = tuning},
};

static const wfs_setting gptq_meta[] = {
    {"rotation", "false"},
    {"*"},
    {0},
};

/* How the values were found, and which kernel is to run them. */
static const wfs_setting gptq_layer[] = {
    {"damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse "
     "lm_head lm_head_quantized model_name_or_path model_file_base_name tokenizer pad_token_id "
     "model_seqlen max_input_length cache_block_outputs module_name_preceding_first_block "
     "modules_in_block_to_quantize use_cuda_fp16 use_exllama disable_exllama exllama_config "
     "backend hyb_act pack_impl"},
    {"desc_act", "true false", note_order},
    {"pack_dtype", "int32 torch.int32"},
    {"is_marlin_format", "false"},
    {"meta", .inner = gptq_meta},
    {.inner = groups},
};

static const wfs_setting gptq_layers[] = {{"*", .inner = gptq_layer}, {0}};

static const wfs_setting gptq[] = {
    {"checkpoint_format format", "gptq gptq_v2", note_gptq_format},
    {"method", "gptq"},
    {"dynamic", .inner = gptq_layers},
    {.inner = gptq_layer},
};

static const wfs_setting awq[] = {
    {"version format checkpoint_format", "gemm"},
    {"method", "awq"},
    {"zero_point", "true false"},
    {"do_fuse fuse_max_seq_len modules_to_fuse"},
    {"backend", "auto autoawq auto_trainable gemm gemm_triton torch_awq torch_fused_awq marlin "
                "machete exllama_v1 exllama_v2"},
    {"pack_method", "reorder"},
    {"dynamic", .inner = gptq_layers},
    {.inner = gptq_layer},
};

static const wfs_setting auto_round[] = {
    {"packing_format", "auto auto_round auto_round:gptqmodel auto_round:auto_gptq auto_round:gptq "
                       "auto_round:auto_awq auto_round:awq auto_round:llm_compressor "
                       "auto_round:fp8 auto_round:fp8_static", note_packing},
    {"backend", .note = note_backend},
    {"extra_config regex_config", .inner = gptq_layers},
    {"activation_scheme"},
    {"fmt", "e4m3 e5m2"},
    {.inner = gptq},
};

static const wfs_setting mlx_layer[] = {
    {"bits group_size", "*"},
    {"mode", "affine mxfp4 mxfp8 nvfp4"},
    {0},
};

/* Any other key is the name of a layer. */
static const wfs_setting mlx[] = {
    {"bits group_size", "*"},
    {"mode", "affine mxfp4 mxfp8 nvfp4"},
    {"*.* *head *embed* output", "true false", .inner = mlx_layer},
    {"*", "false", .inner = mlx_layer},
    {0},
};

/* clang-format on */

/* One of compressed-tensors' config_groups. */
static bool note_group(wfs_claims *claims, const json_t *group)
{
    const json_t *weights = json_object_get(group, "weights");
    if (!json_is_object(weights))
        return true;
    bool has_nibbles = whole(json_object_get(weights, "num_bits")) == 4;
    unsigned kinds = has_nibbles ? FOUR_BIT_FLOATS : WFS_KIND_FP8;
    bool is_float = is(json_object_get(weights, "type"), "float");
    claims->kinds |= is_float ? kinds : WFS_KIND_OTHER;
    claims->lists_blocks |= is(json_object_get(weights, "strategy"), "tensor channel");
    if (is_float && json_is_false(json_object_get(weights, "symmetric")))
        claims->doubted_kinds |= kinds;
    /* That format packs into int32, which no scheme of floats has. */
    if (!is_float && has_nibbles && !is(json_object_get(group, "format"), "pack-quantized"))
        claims->doubted_kinds |= kinds;
    return true;
}

static bool note_compression(wfs_claims *claims, const json_t *value)
{
    claims->is_dense |= is(value, "dense decompressed");
    if (is(value, "pack-quantized int-quantized"))
        claims->doubted_kinds |= FOUR_BIT_FLOATS;
    return true;
}

static bool note_algorithm(wfs_claims *claims, const json_t *value)
{
    if (is(value, "*NVFP4*"))
        claims->kinds |= WFS_KIND_NVFP4;
    else if (is(value, "*MXFP4*"))
        claims->kinds |= WFS_KIND_MXFP4;
    else if (is(value, "*FP8*"))
        claims->kinds |= WFS_KIND_FP8;
    return !is(value, "FP8_PB_WO") || add_block(claims, (wfs_block){128, 128});
}

/* A list is of stages. Only NVFP4's two are known, of which the second is for the scales. */
static bool note_quark_weight(wfs_claims *claims, const json_t *value)
{
    const json_t *first = json_is_array(value) ? json_array_get(value, 0) : value;
    const json_t *dtype = json_object_get(first, "dtype");
    if (json_array_size(value) > 1) {
        claims->kinds |= WFS_KIND_NVFP4;
        return is(dtype, "fp4") && json_array_size(value) == 2 &&
               json_is_true(json_object_get(json_array_get(value, 1), "is_scale_quant"));
    }
    claims->kinds |= is(dtype, "fp4") ? WFS_KIND_MXFP4 : WFS_KIND_FP8;
    return !is(json_object_get(first, "qscheme"), "per_channel") ||
           json_number_value(json_object_get(first, "ch_axis")) == 0;
}

static bool note_comfy_format(wfs_claims *claims, const json_t *value)
{
    claims->lists_blocks = true;
    if (is(value, "nvfp4"))
        claims->kinds |= WFS_KIND_NVFP4;
    else
        claims->kinds |= is(value, "mxfp8") ? WFS_KIND_TILED_MXFP8 : WFS_KIND_FP8;
    return true;
}

/* clang-format off */

#define COMPRESSIONS "dense naive-quantized float-quantized int-quantized pack-quantized " \
                     "nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized mixed-precision"

static const wfs_setting group_weights[] = {
    {"observer observer_kwargs actorder scale_dtype zp_dtype"},
    {"num_bits", "*"},
    {"type", "int float"},
    {"symmetric dynamic", "true false"},
    {"strategy", "tensor channel group tensor_group block"},
    {"group_size block_structure", .note = note_block},
    {0},
};

static const wfs_setting config_group[] = {
    {"targets input_activations output_activations"},
    {"format", COMPRESSIONS},
    {"weights", .inner = group_weights},
    {0},
};

static const wfs_setting config_groups[] = {{"*", .note = note_group, .inner = config_group}, {0}};

static const wfs_setting sparsity[] = {
    {"format", "dense"},
    {"targets ignore global_sparsity sparsity_structure registry_requires_subclass"},
    {0},
};

static const wfs_setting compressed_tensors[] = {
    {"version kv_cache_scheme global_compression_ratio run_compressed use_optimized_inference"},
    {"config_groups", .inner = config_groups},
    {"format", COMPRESSIONS, note_compression},
    {"quantization_status", "initialized calibration frozen compressed decompressed",
     note_compression},
    {"sparsity_config", .inner = sparsity},
    {.inner = tuning},
};

static const wfs_setting modelopt_layer[] = {
    {"quant_algo quant_type", "FP8 FP8_PER_CHANNEL_PER_TOKEN FP8_PB_WO MXFP8 NVFP4 W4A16_NVFP4 "
                              "W4A8_NVFP4_FP8 MXFP4 W4A16_MXFP4 W4A8_MXFP4_FP8 MIXED_PRECISION",
     note_algorithm},
    {"group_size weight_block_size", .note = note_block},
    {"has_zero_point pre_quant_scale", "false"},
    {.inner = excluded_layers},
};

static const wfs_setting modelopt_layers[] = {{"*", .inner = modelopt_layer}, {0}};

static const wfs_setting modelopt[] = {
    {"producer quant_library kv_cache_*"},
    {"quantization", .inner = modelopt},
    {"quantized_layers", .inner = modelopt_layers},
    {"config_groups", .inner = config_groups},
    {.inner = modelopt_layer},
};

static const wfs_setting quark_weight[] = {
    {"is_dynamic ch_axis round_method scale_type zero_point_type scale_calculation_mode "
     "observer_cls is_scale_quant enable_buffer_reuse max_input_numel"},
    {"dtype", "fp4 fp8_e4m3 fp8_e5m2"},
    {"qscheme", "per_tensor per_channel per_group per_block"},
    {"scale_format", "e8m0 e4m3 float32"},
    {"symmetric", "true"},
    {"group_size block_size", .note = note_block},
    {0},
};

static const wfs_setting quark_layer[] = {
    {"input_tensors output_tensors target_device"},
    {"weight", .note = note_quark_weight, .inner = quark_weight},
    {0},
};

static const wfs_setting quark_layers[] = {{"*", .inner = quark_layer}, {0}};

/* These leave nothing to be done when the model runs. */
static const wfs_setting quark_algorithm[] = {
    {"name", "awq gptq gptaq qronos smooth autosmoothquant"},
    {"*"},
    {0},
};

static const wfs_setting quark[] = {
    {"exclude version quant_mode softmax_quant_spec kv_cache_*"},
    {"global_quant_config", .inner = quark_layer},
    {"layer_quant_config layer_type_quant_config", .inner = quark_layers},
    {"algo_config", .inner = quark_algorithm},
    {"export", .inner = quark_export},
    {0},
};

/* Of one layer. */
static const wfs_setting comfy[] = {
    {"format", "float8_e4m3fn float8_e5m2 fp8 mxfp8 nvfp4", note_comfy_format},
    {"full_precision_matrix_mult num_experts orig_dtype orig_shape"},
    {"group_size", .note = note_block},
    {"convrot", "false"},
    {0},
};

static const wfs_method methods[] = {
    {"fp8", "mxfp8", fp8},
    {"fbgemm_fp8", "", fbgemm},
    {"mxfp4", "", excluded_layers},
    {"gptq", "", gptq},
    {"awq", "", awq},
    {"auto-round", "auto_round intel/auto-round", auto_round},
    {"mlx", "", mlx},
    {"compressed-tensors", "compressed_tensors", compressed_tensors},
    {"modelopt", "modelopt_fp4 modelopt_fp8 modelopt_mxfp8 modelopt_mixed", modelopt},
    {"quark", "", quark},
    {"ComfyUI", "", comfy},
};

/* clang-format on */

const wfs_method *wfs_method_find(const char *name)
{
    for (size_t i = 0; i < WFS_COUNT(methods); i++)
        if (wfs_is_among(wfs_slice_of(name), methods[i].name) ||
            wfs_is_among(wfs_slice_of(name), methods[i].other_names))
            return &methods[i];
    return NULL;
}

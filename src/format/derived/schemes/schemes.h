/* The functions that the rows of table.c name. Each plan fails if anything is in doubt. */
#pragma once

#include "format/derived/schemes/plan.h"

/* ggml.c */
bool wfs_is_from_gguf(const wfs_plan *plan);
/* Whether llama.cpp would multiply the floats of LAYER by a tensor beside them. */
bool wfs_ggml_is_scaled(const wfs_plan *plan, const wfs_layer *layer);
bool wfs_is_ggml(const wfs_plan *plan);
int wfs_plan_ggml(wfs_plan *plan);

/* comfy.c. Finds what ComfyUI's marker tensor and metadata say of the layer. */
int wfs_plan_read_comfy(wfs_plan *plan);
bool wfs_is_comfy_nvfp4(const wfs_plan *plan);
bool wfs_is_comfy_mxfp8(const wfs_plan *plan);
int wfs_plan_comfy_nvfp4(wfs_plan *plan);
int wfs_plan_comfy_mxfp8(wfs_plan *plan);

/* fp8.c. The one tensor that is named as FP8's scales are. */
int wfs_plan_find_scales(const wfs_plan *plan, wfs_item **scales);
/* The type to read them as, in which bytes are powers of two; or WFS_DTYPE_UNKNOWN. */
wfs_dtype wfs_scales_dtype(const wfs_item *scales);
bool wfs_is_scaled_fp8(const wfs_plan *plan);
int wfs_plan_fp8(wfs_plan *plan);

/* fp4.c */
#define WFS_MX_BLOCK 32
#define WFS_NV_BLOCK 16
bool wfs_is_mxfp4(const wfs_plan *plan);
bool wfs_is_nvfp4(const wfs_plan *plan);
bool wfs_is_packed_mxfp4(const wfs_plan *plan);
bool wfs_is_packed_nvfp4(const wfs_plan *plan);
bool wfs_is_gpt_oss(const wfs_plan *plan);
int wfs_plan_mxfp4(wfs_plan *plan);
int wfs_plan_nvfp4(wfs_plan *plan);
int wfs_plan_packed_nvfp4(wfs_plan *plan);
int wfs_plan_gpt_oss(wfs_plan *plan);

/* mlx.c */
bool wfs_is_mlx(const wfs_plan *plan);
int wfs_plan_mlx(wfs_plan *plan);

/* qweight.c */
bool wfs_is_awq(const wfs_plan *plan);
bool wfs_is_gptq(const wfs_plan *plan);
int wfs_plan_awq(wfs_plan *plan);
int wfs_plan_gptq(wfs_plan *plan);

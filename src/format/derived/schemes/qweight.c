/* GPTQ and AWQ. Both store a matrix of inputs by outputs in words of 32 bits: GPTQ packs its
 * columns, and AWQ its rows. */
#include "format/derived/schemes/schemes.h"

/* Of zero points or groups that are looked at together. Three words hold whole fields of 3 bits. */
#define WINDOW_WORDS (3 * 4096)

typedef struct parts {
    wfs_item *scales;
    wfs_item *zeros;
    uint64_t groups;
    uint64_t outputs;
    uint64_t bits;
} parts;

static bool find_parts(const wfs_plan *plan, parts *p)
{
    *p = (parts){wfs_plan_part(plan, "scales"), wfs_plan_part(plan, "qzeros")};
    if (!p->scales || !p->zeros || plan->rank != 2 || plan->values->stored.dtype != WFS_DTYPE_I32)
        return false;
    const wfs_tensor *scales = &p->scales->stored.info;
    const wfs_tensor *zeros = &p->zeros->stored.info;
    if (scales->rank != 2 || zeros->rank != 2 || !scales->size ||
        !wfs_is_scale_dtype(p->scales->stored.dtype) || p->zeros->stored.dtype != WFS_DTYPE_I32)
        return false;
    p->groups = scales->shape[0];
    p->outputs = scales->shape[1];
    p->bits = zeros->shape[1] * 32 / p->outputs;
    return zeros->shape[0] == p->groups && p->bits * p->outputs == zeros->shape[1] * 32 &&
           p->bits >= 2 && p->bits <= 8;
}

bool wfs_is_gptq(const wfs_plan *plan)
{
    return wfs_slice_ends(wfs_item_name(plan->values), "qweight");
}

bool wfs_is_awq(const wfs_plan *plan)
{
    parts p;
    return wfs_is_gptq(plan) && find_parts(plan, &p) && p.bits == 4 &&
           plan->shape[1] * 8 == p.outputs;
}

/* With IS_INDEXED, a g_idx says which group each input is in. */
static int plan_matrix(wfs_plan *plan, const parts *p, uint64_t inputs, bool is_indexed)
{
    for (const wfs_claims *c = plan->claims; c < plan->claims + plan->claim_count; c++)
        if (c->bits && !(c->bits >> p->bits & 1))
            return wfs_plan_doubt(plan, "it has %ju bits, which the bits in %s contradict",
                                  (uintmax_t)p->bits, c->place);
    wfs_block block;
    WFS_TRY(wfs_plan_configured_block(plan, (wfs_block){p->outputs, inputs},
                                      (wfs_block){p->outputs, p->groups}, &block));
    uint64_t group = block.columns;
    if (!group && (is_indexed || inputs % p->groups == 0))
        group = wfs_divide_up(inputs, p->groups);
    if (!group || wfs_divide_up(inputs, group) != p->groups)
        return wfs_plan_doubt(plan, "the size of its groups is in doubt");
    wfs_dtype dtype = p->scales->stored.dtype;
    plan->scaling = (wfs_scaling){p->outputs,
                                  inputs,
                                  1,
                                  group,
                                  .bits = (uint8_t)p->bits,
                                  .adjustment = WFS_ADJUST_SUBTRACT,
                                  .rounding = dtype};
    WFS_TRY(wfs_plan_add_transposed(plan, plan->values, WFS_DTYPE_UNKNOWN, plan->shape[0],
                                    plan->shape[1]));
    plan->shape[0] = p->outputs;
    plan->shape[1] = inputs;
    WFS_TRY(wfs_plan_add_transposed(plan, p->scales, dtype, p->groups, p->outputs));
    return wfs_plan_add_transposed(plan, p->zeros, WFS_DTYPE_UNKNOWN, p->groups,
                                   p->zeros->stored.info.shape[1]);
}

int wfs_plan_awq(wfs_plan *plan)
{
    parts p;
    if (!find_parts(plan, &p))
        return wfs_plan_doubt(plan, "it lacks the scales and qzeros that AWQ has");
    WFS_TRY(plan_matrix(plan, &p, plan->shape[0], false));
    plan->scaling.packing = WFS_PACKED_AWQ;
    return 0;
}

/* Only the settings tell how the zero points are stored. Those that do not say mean less one. */
static int find_convention(const wfs_plan *plan, const parts *p, bool *is_less_one)
{
    unsigned zeros = 0;
    for (const wfs_claims *c = plan->claims; c < plan->claims + plan->claim_count; c++) {
        zeros |= c->zeros;
        /* GPTQModel keeps each bit of these in a plane of its own. */
        if (p->bits > 4 && p->bits < 8 && strcmp(c->method, "auto-round") != 0)
            return wfs_plan_doubt(plan, "weightfs does not know how %s packs %ju bits", c->method,
                                  (uintmax_t)p->bits);
    }
    if (!plan->claim_count)
        return wfs_plan_doubt(plan,
                              "its zero points are in doubt, since no config.json or "
                              "quantize_config.json beside its file calls it gptq or gptq_v2");
    if (zeros == WFS_ZEROS_BY_BACKEND)
        return wfs_plan_doubt(plan, "its zero points are in doubt, since its configuration has a "
                                    "backend but no packing_format");
    if (zeros & WFS_ZEROS_LESS_ONE && zeros & WFS_ZEROS_AS_THEY_ARE)
        return wfs_plan_doubt(plan, "its zero points are in doubt, since its settings give two "
                                    "formats");
    *is_less_one = !(zeros & WFS_ZEROS_AS_THEY_ARE);
    return 0;
}

typedef struct census {
    bool is_uniform;
    uint32_t first;
    bool has_wrapped; /* a field is all ones, with another above it in the word */
} census;

/* WORDS has room for one more than COUNT. */
static census survey(uint32_t *words, size_t count, uint64_t bits)
{
    uint32_t mask = (1U << bits) - 1;
    census c = {true, words[0] & mask};
    words[count] = 0;
    for (size_t bit = 0; bit + bits <= count * 32; bit += bits) {
        uint64_t pair = words[bit / 32] | (uint64_t)words[bit / 32 + 1] << 32;
        uint32_t field = pair >> bit % 32 & mask;
        c.is_uniform &= field == c.first;
        c.has_wrapped |= field == mask && (bit + bits) % 32;
    }
    return c;
}

/* Symmetric zero points are all the middle of the range, so the first few show whether the settings
 * tell the truth. Others are all read, since one of 0 has no form less one: some writers borrow
 * from the field above it, some overwrite that, and some leave it. */
static int check_zeros(const wfs_plan *plan, const parts *p, bool is_less_one)
{
    const wfs_manifest_tensor *zeros = &p->zeros->stored;
    uint32_t middle = 1U << (p->bits - 1);
    bool is_asymmetric = false;
    for (size_t i = 0; i < plan->claim_count; i++)
        is_asymmetric |= plan->claims[i].is_asymmetric;
    size_t window = WINDOW_WORDS / p->bits * p->bits * sizeof(uint32_t);
    WFS_AUTOFREE uint32_t *words = malloc(window + sizeof(uint32_t));
    if (!words)
        return wfs_fail_memory(plan->error);
    for (uint64_t at = 0; at < zeros->info.size; at += window) {
        size_t length = wfs_min(zeros->info.size - at, window);
        WFS_TRY(wfs_layer_read(&plan->layer, zeros, at, words, length, plan->error));
        census c = survey(words, length / sizeof(uint32_t), p->bits);
        bool is_symmetric = at == 0 && c.is_uniform && !is_asymmetric;
        if (is_symmetric && c.first == middle - !is_less_one)
            return wfs_plan_doubt(plan,
                                  "its zero points are in doubt: %s stores %u for each, where the "
                                  "configured format has %u",
                                  zeros->info.name, c.first, middle - is_less_one);
        if (!is_less_one || (is_symmetric && c.first == middle - 1))
            return 0;
        if (c.has_wrapped)
            return wfs_plan_doubt(plan,
                                  "its zero points are in doubt: %s has one of 0, which writers of "
                                  "GPTQ's first format store in different ways",
                                  zeros->info.name);
    }
    return 0;
}

static bool fits_inputs(const wfs_manifest_tensor *index, uint64_t inputs)
{
    return index->dtype == WFS_DTYPE_I32 && index->info.size == inputs * sizeof(uint32_t);
}

/* The edit has no g_idx, which is well if the groups lie in order. */
static int check_order(wfs_plan *plan, const parts *p)
{
    const wfs_manifest_tensor *index = wfs_layer_find(&plan->stored, "g_idx");
    const wfs_scaling *s = &plan->scaling;
    for (size_t i = 0; !index && p->groups > 1 && i < plan->claim_count; i++)
        if (plan->claims[i].reorders_columns)
            return wfs_plan_doubt(plan, "its g_idx is missing, though %s has desc_act",
                                  plan->claims[i].place);
    if (!index || !fits_inputs(index, s->columns))
        return 0;
    WFS_AUTOFREE uint32_t *groups = malloc(WINDOW_WORDS * sizeof(uint32_t));
    if (!groups)
        return wfs_fail_memory(plan->error);
    for (uint64_t at = 0; at < s->columns; at += WINDOW_WORDS) {
        size_t count = wfs_min(s->columns - at, WINDOW_WORDS);
        WFS_TRY(wfs_layer_read(&plan->stored, index, at * sizeof(uint32_t), groups,
                               count * sizeof(uint32_t), plan->error));
        for (size_t i = 0; i < count; i++)
            if (groups[i] != (at + i) / s->block_columns)
                return 0;
    }
    plan->spared = "g_idx";
    return 0;
}

int wfs_plan_gptq(wfs_plan *plan)
{
    parts p;
    bool is_less_one = true;
    if (!find_parts(plan, &p))
        return wfs_plan_doubt(
            plan,
            "it lacks the scales and qzeros that GPTQ and AWQ have, or is not in their types");
    if (plan->shape[1] != p.outputs || plan->shape[0] * 32 % p.bits)
        return wfs_plan_doubt(plan, "its layout is neither GPTQ's nor that of AWQ's GEMM");
    uint64_t inputs = plan->shape[0] * 32 / p.bits;
    wfs_item *index = wfs_plan_part(plan, "g_idx");
    if (index && !fits_inputs(&index->stored, inputs))
        return wfs_plan_misfit(plan, index);
    WFS_TRY(find_convention(plan, &p, &is_less_one));
    WFS_TRY(plan_matrix(plan, &p, inputs, index != NULL));
    WFS_TRY(check_zeros(plan, &p, is_less_one));
    plan->scaling.packing = WFS_PACKED_ALONG;
    plan->scaling.adjustment = is_less_one ? WFS_ADJUST_SUBTRACT_NEXT : WFS_ADJUST_SUBTRACT;
    plan->scaling.has_groups = index != NULL;
    if (index)
        return wfs_plan_add(plan, index, WFS_DTYPE_UNKNOWN);
    return check_order(plan, &p);
}

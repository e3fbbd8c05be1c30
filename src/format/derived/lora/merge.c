/* Every tensor of the adapter must find a use: as one of a module's two factors, as the bias of the
 * second, or as a whole tensor that takes the place of the base's. Those come first, since the
 * factors are added to them too. */
#include "format/derived/lora/merge.h"

#include <math.h>

#include "format/derived/among.h"
#include "format/derived/effort.h"
#include "format/derived/lora/adapter.h"
#include "format/derived/schemes/signs.h"

/* What peft puts before each name, and between a module with a LoRA and its own tensors. */
#define PREFIX "base_model.model."
#define WRAPPED ".base_layer"
#define CURE_FOR_TYING "give the head a tensor of its own, with `add` and `rename`"

static const char embeddings[] = "*embed_tokens *wte *word_embeddings *embed_in shared *.shared";
static const char heads[] = "*lm_head *embed_out *proj_out *predictions.decoder";
/* The parts of names that peft makes up. */
static const char inventions[] = "*lora_* *.modules_to_save.* *.original_module.* *" WRAPPED ".*";

typedef struct merging {
    wfs_plan *plan;
    double scale;
    wfs_adapter adapter;
    wfs_edit_state tensors; /* the adapter's. Each is dropped once it is used. */
    wfs_dtype dtype;        /* of the model, as far as the merged weights tell */
    wfs_text name;
} merging;

static void merging_clear(merging *m)
{
    wfs_adapter_clear(&m->adapter);
    wfs_edit_state_clear(&m->tensors);
    wfs_text_clear(&m->name);
}

static wfs_slice without(wfs_slice text, const char *start, const char *end)
{
    size_t skip = wfs_slice_starts(text, start) ? strlen(start) : 0;
    text = (wfs_slice){text.bytes + skip, text.length - skip};
    return (wfs_slice){text.bytes, text.length - (wfs_slice_ends(text, end) ? strlen(end) : 0)};
}

static wfs_slice module_of(wfs_slice name)
{
    return without(wfs_module_of(name), "", ".");
}

/* Sets the name to STEM and then END, and ITEM to the tensor of that name in EDIT, or NULL. */
static int find(merging *m, const wfs_edit_state *edit, wfs_slice stem, const char *end,
                wfs_item **item)
{
    wfs_text_reset(&m->name);
    wfs_text_add(&m->name, stem.bytes, stem.length);
    wfs_text_puts(&m->name, end);
    if (m->name.failed)
        return wfs_fail_memory(m->plan->error);
    *item = wfs_edit_find(edit, (wfs_slice){m->name.data, m->name.length});
    return 0;
}

/* Of the name that was looked for last. */
static int fail_missing(const merging *m, wfs_slice module)
{
    return wfs_plan_doubt(m->plan, "there is no tensor %s to merge it into; %s", m->name.data,
                          wfs_is_among(module, heads)
                              ? "if that is tied to the embedding, " CURE_FOR_TYING
                              : "if the base has other names, `rename` them first");
}

/* Some formats store one tensor under two names, and peft would change it under both. */
static int check_untied(const merging *m, const wfs_item *item)
{
    const wfs_edit_state *edit = m->plan->edit;
    const wfs_manifest_tensor *own = item->origin.tensor;
    wfs_slice module = module_of(wfs_item_name(item));
    if (!wfs_is_among(module, embeddings) && !wfs_is_among(module, heads))
        return 0;
    *m->adapter.visits += edit->count;
    for (const wfs_item *other = edit->items; other < edit->items + edit->count; other++) {
        const wfs_manifest_tensor *stored = other->origin.tensor;
        if (!other->is_gone && other->origin.manifest == item->origin.manifest && stored != own &&
            stored->source == own->source && stored->source_offset == own->source_offset &&
            stored->info.size == own->info.size && !stored->decoder)
            return wfs_plan_doubt(m->plan, "%s is tied to %s; `drop` the head first",
                                  item->stored.info.name, other->stored.info.name);
    }
    return 0;
}

/* Sets TARGET to the base's tensor that is to be added to. */
static int find_target(merging *m, wfs_slice module, const char *leaf, wfs_item **target)
{
    WFS_TRY(find(m, m->plan->edit, module, leaf, target));
    if (!*target)
        return fail_missing(m, module);
    WFS_TRY(wfs_plan_refuse_quantised(m->plan, *target));
    if (!wfs_holds_floats(&(*target)->stored) || (*target)->stored.dtype == WFS_DTYPE_F64)
        return wfs_plan_doubt(m->plan, "%s is %s, and only floats of up to 32 bits are merged into",
                              m->name.data, (*target)->stored.info.dtype);
    return check_untied(m, *target);
}

/* Sets PART to the adapter's tensor of floats that is called STEM and then END, and uses it up. */
static int take_part(merging *m, wfs_slice stem, const char *end, const wfs_manifest_tensor **part)
{
    wfs_item *item;
    WFS_TRY(find(m, &m->tensors, stem, end, &item));
    if (!item || !wfs_holds_floats(&item->stored))
        return wfs_plan_doubt(m->plan, "the adapter has no tensor of floats %s", m->name.data);
    wfs_edit_drop(&m->tensors, item);
    *part = &item->stored;
    return 0;
}

static int merge_bias(merging *m, wfs_slice stem, double scaling)
{
    const wfs_manifest_tensor *tensors[2];
    wfs_item *target;
    WFS_TRY(take_part(m, stem, ".lora_B.bias", &tensors[1]));
    WFS_TRY(find_target(m, without(stem, PREFIX, ""), ".bias", &target));
    tensors[0] = &target->stored;
    if (!wfs_have_one_shape(&tensors[0]->info, &tensors[1]->info, 0))
        return wfs_plan_doubt(m->plan, "the shape of its bias is not that of %s", m->name.data);
    return wfs_edit_sum(m->plan->edit, &target->stored, tensors, (double[]){1, scaling}, 2,
                        m->plan->error);
}

/* A convolution's kernel counts among the columns of A and of the weights. */
static bool fits(const wfs_tensor *weights, const wfs_tensor *a, const wfs_tensor *b,
                 bool is_transposed)
{
    if (weights->rank != a->rank || b->rank != a->rank || b->shape[1] != a->shape[0])
        return false;
    for (size_t i = 2; i < b->rank; i++)
        if (b->shape[i] != 1)
            return false;
    if (is_transposed)
        return a->rank == 2 && weights->shape[0] == a->shape[1] && weights->shape[1] == b->shape[0];
    return weights->shape[0] == b->shape[0] && wfs_have_one_shape(weights, a, 1);
}

/* HOW lacks only the sizes. */
static int add_product(merging *m, wfs_manifest_tensor *weights, const wfs_manifest_tensor *a,
                       const wfs_manifest_tensor *b, wfs_merging how)
{
    wfs_edit_state *edit = m->plan->edit;
    wfs_error *error = m->plan->error;
    wfs_decoder decoder =
        wfs_decoder_of_operation(WFS_OP_MERGE, weights->dtype, weights->info.size);
    how.rows = weights->info.shape[0];
    how.columns = weights->info.size / decoder.unit / how.rows;
    how.rank = a->info.shape[0];
    decoder.operation.merge = how;
    if (!wfs_merging_is_within_limits(&decoder.operation.merge))
        return wfs_plan_doubt(m->plan, "its rank times the length of a row is over the limit of %d",
                              WFS_MAX_FACTOR);
    const wfs_manifest_tensor *tensors[WFS_MERGE_OPERANDS] = {
        [WFS_MERGE_WEIGHTS] = weights,
        [WFS_MERGE_LEFT] = how.is_transposed ? a : b,
        [WFS_MERGE_RIGHT] = how.is_transposed ? b : a};
    wfs_data operands[WFS_MERGE_OPERANDS];
    for (size_t i = 0; i < WFS_MERGE_OPERANDS; i++)
        WFS_TRY(wfs_edit_operand(edit, tensors[i], WFS_DTYPE_F32, &operands[i], error));
    return wfs_edit_operate(edit, weights, &decoder, operands, WFS_MERGE_OPERANDS, error);
}

/* The names of the module's tensors in the adapter start with STEM. */
static int merge_module(merging *m, wfs_slice stem, bool is_embedding)
{
    wfs_slice module = without(stem, PREFIX, "");
    const wfs_manifest_tensor *a;
    const wfs_manifest_tensor *b;
    wfs_item *target;
    double scaling;
    WFS_TRY(take_part(m, stem, is_embedding ? ".lora_embedding_A" : ".lora_A.weight", &a));
    WFS_TRY(take_part(m, stem, is_embedding ? ".lora_embedding_B" : ".lora_B.weight", &b));
    if (a->info.rank < 2 || !a->info.size || !b->info.size)
        return wfs_plan_doubt(m->plan, "the factors are no matrices, or are empty");
    WFS_TRY(wfs_adapter_scaling(&m->adapter, module, a->info.shape[0], &scaling, m->plan->error));
    scaling *= m->scale;
    if (!isfinite((float)scaling))
        return wfs_plan_doubt(m->plan, "its scaling of %g overflows", scaling);
    WFS_TRY(find_target(m, module, ".weight", &target));
    const wfs_tensor *weights = &target->stored.info;
    bool is_transposed =
        is_embedding || (a->info.rank == 2 && wfs_adapter_has(&m->adapter, "fan_in_fan_out"));
    if (!fits(weights, &a->info, &b->info, is_transposed))
        return wfs_plan_doubt(m->plan, "the shapes of the factors do not fit %s%s", weights->name,
                              !is_embedding && fits(weights, &a->info, &b->info, !is_transposed)
                                  ? ", unless fan_in_fan_out is wrong for it"
                                  : "");
    m->dtype = target->stored.dtype;
    /* Only for an embedding does peft round the product before it adds it. */
    wfs_merging how = {
        .scale = (float)scaling, is_transposed, is_embedding ? m->dtype : WFS_DTYPE_F32};
    WFS_TRY(add_product(m, &target->stored, a, b, how));
    if (!is_embedding && wfs_adapter_has(&m->adapter, "lora_bias"))
        return merge_bias(m, stem, scaling);
    return 0;
}

static int merge_factors(merging *m, wfs_item *item)
{
    wfs_slice name = wfs_item_name(item);
    if (wfs_slice_ends(name, ".lora_A.weight"))
        return merge_module(m, without(name, "", ".lora_A.weight"), false);
    if (wfs_slice_ends(name, ".lora_embedding_A"))
        return merge_module(m, without(name, "", ".lora_embedding_A"), true);
    return 0;
}

/* Sets the name to the one that ITEM has in the model, and OLD to the base's tensor of that name.
 */
static int find_replaced(merging *m, const wfs_item *item, wfs_item **old)
{
    wfs_slice name = without(wfs_item_name(item), PREFIX, "");
    wfs_slice module = module_of(name);
    return find(m, m->plan->edit, without(module, "", WRAPPED), name.bytes + module.length, old);
}

/* The adapter's ITEM goes into the model under the name, as DTYPE if it holds floats. */
static int put_whole(merging *m, wfs_item *item, wfs_dtype dtype)
{
    wfs_edit_state *edit = m->plan->edit;
    wfs_item copy = *item;
    copy.stored.info.name = wfs_pool_copy(&edit->manifest->pool, m->name.data, m->name.length);
    copy.stored.info.name_length = m->name.length;
    if (!copy.stored.info.name)
        return wfs_fail_memory(m->plan->error);
    if (dtype && wfs_holds_floats(&copy.stored))
        WFS_TRY(wfs_edit_cast(edit, &copy.stored, dtype, m->plan->error));
    wfs_edit_drop(&m->tensors, item);
    return wfs_edit_put_item(edit, copy, m->plan->error);
}

/* With new tokens, peft saves a module three times over, and loads the one with the plain name. */
static int drop_spare_copy(merging *m, wfs_item *item)
{
    wfs_slice name = wfs_item_name(item);
    wfs_slice wrapper = module_of(name);
    wfs_item *plain = NULL;
    if (wfs_is_among(wrapper, "*.modules_to_save *.original_module"))
        WFS_TRY(find(m, &m->tensors, module_of(wrapper), name.bytes + wrapper.length, &plain));
    if (plain)
        wfs_edit_drop(&m->tensors, item);
    return 0;
}

/* Done for all before any is replaced, since each change of the names would sort them again. */
static int check_replaced(merging *m, wfs_item *item)
{
    wfs_item *old;
    WFS_TRY(find_replaced(m, item, &old));
    if (!old)
        return 0;
    WFS_TRY(wfs_plan_refuse_quantised(m->plan, old));
    /* There may be more tokens, or more classes. */
    if (!wfs_have_one_shape(&old->stored.info, &item->stored.info, 1) ||
        (old->stored.dtype != item->stored.dtype &&
         !(wfs_holds_floats(&old->stored) && wfs_holds_floats(&item->stored))))
        return wfs_plan_doubt(m->plan, "its type or its shape does not fit %s", m->name.data);
    return 0;
}

static int replace(merging *m, wfs_item *item)
{
    wfs_item *old;
    WFS_TRY(find_replaced(m, item, &old));
    if (!old)
        return 0;
    /* It has factors too, and once it is replaced a tie would not show. */
    if (wfs_slice_ends(module_of(wfs_item_name(item)), WRAPPED))
        WFS_TRY(check_untied(m, old));
    return put_whole(m, item, old->stored.dtype);
}

/* What is left may only be a module that the base lacks, such as a classifier or a tied head. */
static int add_new(merging *m, wfs_item *item)
{
    wfs_slice name = without(wfs_item_name(item), PREFIX, "");
    wfs_slice module = module_of(name);
    wfs_item *old;
    WFS_TRY(find_replaced(m, item, &old));
    if (wfs_is_among(name, inventions))
        return wfs_plan_doubt(m->plan, "no setting gives it a use");
    if (!wfs_adapter_saves(&m->adapter, module) && !wfs_is_among(module, heads))
        return fail_missing(m, module);
    return put_whole(m, item, m->dtype);
}

/* peft parts a saved embedding from the head, which keeps the old weights. Here the head would be
 * missing, and a loader would tie it to the new ones. */
static int check_head(const merging *m)
{
    const wfs_edit_state *edit = m->plan->edit;
    const wfs_item *saved = NULL;
    if (!wfs_adapter_may_have_tied_head(&m->adapter) ||
        wfs_adapter_has(&m->adapter, "ensure_weight_tying"))
        return 0;
    for (const wfs_item *item = edit->items; item < edit->items + edit->count; item++) {
        wfs_slice module = module_of(wfs_item_name(item));
        if (!item->is_gone && wfs_is_among(module, heads))
            return 0;
        if (item->step == edit->step && wfs_is_among(module, embeddings) &&
            wfs_adapter_saves(&m->adapter, module))
            saved = item;
    }
    if (!saved)
        return 0;
    return wfs_plan_doubt(
        m->plan, "the modules_to_save part %s from the head that is tied to it; " CURE_FOR_TYING,
        saved->stored.info.name);
}

static int visit_unused(merging *m, int (*visit)(merging *m, wfs_item *item))
{
    for (size_t i = 0; i < m->tensors.count; i++) {
        wfs_item *item = &m->tensors.items[i];
        *m->adapter.visits += WFS_VISITS_TO_JUDGE;
        if (!item->is_gone && visit(m, item) < 0)
            return wfs_fail_at_tensor(wfs_item_name(item), m->plan->error);
        WFS_TRY(wfs_effort_check(&(wfs_effort){*m->adapter.visits}, 0, 0, m->plan->error));
    }
    return 0;
}

static int check_prefix(merging *m, wfs_item *item)
{
    if (!wfs_slice_starts(wfs_item_name(item), PREFIX))
        return wfs_plan_doubt(m->plan, "its name does not start with " PREFIX ", as peft's do");
    return 0;
}

int wfs_edit_merge(wfs_plan *plan, const wfs_term *adapter, const wfs_fileset *files,
                   uint64_t *visits)
{
    WFS_AUTO(merging) m = {plan, adapter->weight, {visits}, {plan->edit->manifest}};
    WFS_TRY(wfs_adapter_read(&m.adapter, files, plan->fileset, plan->error));
    if (!plan->edit->count)
        return wfs_plan_doubt(plan, "there is nothing to merge into; `add` the base first");
    if (!adapter->manifest->tensor_count)
        return wfs_plan_doubt(plan, "%s holds no tensors", adapter->path);
    *visits += WFS_VISITS_TO_JUDGE * plan->edit->count;
    for (size_t i = 0; i < adapter->manifest->tensor_count; i++)
        WFS_TRY(wfs_edit_put(&m.tensors, adapter->manifest, i, adapter->first, plan->error));
    WFS_TRY(visit_unused(&m, check_prefix));
    WFS_TRY(visit_unused(&m, drop_spare_copy));
    WFS_TRY(visit_unused(&m, check_replaced));
    WFS_TRY(visit_unused(&m, replace));
    WFS_TRY(visit_unused(&m, merge_factors));
    WFS_TRY(visit_unused(&m, add_new));
    return check_head(&m);
}

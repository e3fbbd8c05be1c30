/* What an operation of list.h provides, and what it is given.
 *
 * The decoder calls the operations, and they read their operands through the function that it hands
 * them. They know nothing of sources, stages or one another. */
#pragma once

#include "base/error.h"
#include "decode/decoder_type.h"

/* The operands of one decoder, lent for one call. */
typedef struct wfs_operands {
    const wfs_operand *items;
    size_t count;
    const struct wfs_inputs *inputs;
    /* Each takes one of the items, or a changed copy of one. */
    int (*read)(const wfs_operand *operand, const struct wfs_inputs *inputs, uint64_t offset,
                void *to, size_t length, wfs_error *error);
    const char *(*path)(const wfs_operand *operand, const struct wfs_inputs *inputs);
} wfs_operands;

typedef struct wfs_operation_rules {
    /* Whether a decoder from anywhere can safely be read. Its dtype, its unit and the bounds of
     * OPERANDS have been checked. Each operand is checked too, but maybe only later. */
    bool (*is_sound)(const wfs_decoder *decoder, const wfs_operand *operands);
    /* Fills TO with LENGTH bytes from OFFSET in the result. Safe from several threads. */
    int (*read)(const wfs_decoder *decoder, const wfs_operands *operands, uint64_t offset, void *to,
                size_t length, wfs_error *error);
    /* It is asked only for whole elements, and for any number of them at once. */
    bool is_elementwise;
    /* The most operands, unless they must all be stored; then it is 0, and they may be any number.
     */
    size_t max_operands;
} wfs_operation_rules;

#define WFS_OP_RULES(KIND, name, parameters) extern const wfs_operation_rules wfs_##name##_rules;
WFS_OPERATIONS(WFS_OP_RULES)
#undef WFS_OP_RULES

/* Reads an ONNX model: the initializers and the tensors among the nodes' attributes, in its graph,
 * its subgraphs and its functions. */
#include "format/onnx/tensor.h"
#include "format/reader.h"

#define MAX_DEPTH 64
#define MAX_METADATUM (32 * WFS_MIB)
/* Most of a window after a tensor's name is data that nobody asked for, so it is small. */
#define WINDOW (4 * WFS_KIB)

/* The fields of each message. */
enum {
    IR_VERSION = 1,
    PRODUCER = 2,
    PRODUCER_VERSION = 3,
    DOCUMENTATION = 6,
    GRAPH = 7,
    PROPERTY = 14,
    TRAINING = 20,
    FUNCTION = 25
};
enum {
    NODE = 1,
    INITIALIZER = 5,
    SPARSE_INITIALIZER = 15,
    FUNCTION_NODE = 7
};
enum {
    OUTPUT = 2,
    OPERATOR = 4,
    ATTRIBUTE = 5,
    DOMAIN = 7
};
enum {
    ATTRIBUTE_NAME = 1,
    FLOAT = 2,
    INTEGER = 3,
    STRING = 4,
    TENSOR = 5,
    SUBGRAPH = 6,
    FLOATS = 7,
    INTEGERS = 8,
    STRINGS = 9,
    TENSORS = 10,
    SUBGRAPHS = 11,
    REFERENCE = 21,
    SPARSE = 22,
    SPARSES = 23
};
enum {
    VALUES = 1,
    INDICES = 2,
    SPARSE_DIMS = 3
};

typedef struct node {
    wfs_field output;
    wfs_field attribute_name;
    bool is_constant;
    bool is_classical; /* of ai.onnx.ml, whose weights are lists of floats */
    bool is_fill;      /* ConstantOfShape, whose tensor is one number, and no weight */
    size_t depth;
} node;

static void wfs_onnx_clear(wfs_onnx *onnx)
{
    wfs_stream_clear(&onnx->file.stream);
    wfs_text_clear(&onnx->name);
    wfs_text_clear(&onnx->key);
    wfs_text_clear(&onnx->value);
    wfs_text_clear(&onnx->location);
}

/* A version, a few strings, and the graph. */
static bool recognises(const wfs_head *head)
{
    wfs_field f = {0};
    while (f.end < head->length &&
           wfs_field_at(head->bytes + f.end, head->length - f.end, f.end, &f)) {
        if (f.tag_at == 0 ? !wfs_field_is(&f, IR_VERSION, WFS_WIRE_VARINT) || f.value > UINT8_MAX
                          : f.number > FUNCTION)
            return false;
        if (wfs_field_is(&f, GRAPH, WFS_WIRE_BYTES))
            return true;
    }
    return f.end >= head->length && wfs_field_is(&f, DOCUMENTATION, WFS_WIRE_BYTES);
}

static wfs_claim claims(const wfs_head *head)
{
    return WFS_CLAIM_SECONDARY;
}

static int add_shape(wfs_onnx *onnx, const uint64_t *shape, size_t rank)
{
    WFS_AUTO(wfs_text) json = {0};
    wfs_text_shape(&json, shape, rank);
    wfs_text_puts(&onnx->name, ".shape");
    if (json.failed || onnx->name.failed)
        return wfs_fail_memory(onnx->file.error);
    return wfs_builder_metadata(onnx->file.builder, (wfs_slice){onnx->name.data, onnx->name.length},
                                json.data, onnx->file.error);
}

static int add_sparse(wfs_onnx *onnx, const wfs_field *message, bool has_own_name)
{
    wfs_field parts[INDICES + 1] = {0};
    uint64_t shape[WFS_MAX_RANK];
    size_t rank = 0;
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, message, &f);) {
        if (f.number <= INDICES && f.type == WFS_WIRE_BYTES)
            parts[f.number] = f;
        for (wfs_field n = {0}; f.number == SPARSE_DIMS && rank < WFS_MAX_RANK &&
                                wfs_protobuf_next_number(&onnx->file, &f, &n);)
            shape[rank++] = n.value;
    }
    WFS_TRY(has_own_name ? wfs_onnx_read_name(onnx, &parts[VALUES]) : onnx->file.result);
    size_t length = onnx->name.length;
    onnx->part_of = WFS_WHOLE_SPARSE;
    onnx->naming = WFS_NAME_INNER;
    for (size_t i = VALUES; i <= INDICES; i++) {
        wfs_text_puts(&onnx->name, i == VALUES ? ".values" : ".indices");
        WFS_TRY(wfs_onnx_add_tensor(onnx, &parts[i]));
        onnx->name.length = length;
    }
    onnx->part_of = WFS_WHOLE_ITSELF;
    return onnx->companions ? 0 : add_shape(onnx, shape, rank);
}

/* A Constant's tensor has the name of its output; any other, that and the attribute's. */
static int name_attribute(wfs_onnx *onnx, const node *n)
{
    WFS_TRY(wfs_protobuf_string(&onnx->file, &n->output, WFS_MAX_NAME + 1, &onnx->name));
    WFS_TRY(wfs_protobuf_string(&onnx->file, &n->attribute_name, UINT8_MAX, &onnx->key));
    if (!n->is_constant)
        wfs_text_printf(&onnx->name, ".%s", onnx->key.data);
    onnx->naming = n->depth || !n->is_constant ? WFS_NAME_INNER : WFS_NAME_JOINED;
    return 0;
}

/* NUMBERS holds the attribute's, by field. */
static int add_numbers(wfs_onnx *onnx, const node *n, const wfs_onnx_run *numbers)
{
    WFS_TRY(name_attribute(onnx, n));
    const char *attribute = onnx->key.data;
    if (!n->is_constant || strcmp(attribute, "value_floats") == 0)
        return wfs_onnx_add_numbers(onnx, &numbers[FLOATS], WFS_DTYPE_F32, false);
    if (strcmp(attribute, "value_float") == 0)
        return wfs_onnx_add_numbers(onnx, &numbers[FLOAT], WFS_DTYPE_F32, true);
    if (strcmp(attribute, "value_ints") == 0)
        return wfs_onnx_add_numbers(onnx, &numbers[INTEGERS], WFS_DTYPE_I64, false);
    if (strcmp(attribute, "value_int") == 0)
        return wfs_onnx_add_numbers(onnx, &numbers[INTEGER], WFS_DTYPE_I64, true);
    return strstr(attribute, "string") ? wfs_onnx_leave_out(onnx, WFS_ONNX_STRINGS) : 0;
}

static int read_graph(wfs_onnx *onnx, const wfs_field *graph, size_t depth);

static int read_attribute(wfs_onnx *onnx, node *n, const wfs_field *attribute)
{
    wfs_onnx_run numbers[INTEGERS + 1] = {0};
    bool is_reference = false;
    n->attribute_name = (wfs_field){0};
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, attribute, &f);) {
        is_reference |= f.number == REFERENCE;
        if (wfs_field_is(&f, ATTRIBUTE_NAME, WFS_WIRE_BYTES))
            n->attribute_name = f;
        else if (f.number <= INTEGERS)
            wfs_onnx_run_add(&numbers[f.number], &f);
    }
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, attribute, &f);) {
        bool is_sparse = f.number == SPARSE || f.number == SPARSES;
        if (f.type != WFS_WIRE_BYTES)
            continue;
        if (f.number == SUBGRAPH || f.number == SUBGRAPHS)
            WFS_TRY(read_graph(onnx, &f, n->depth + 1));
        if (n->is_fill || (f.number != TENSOR && f.number != TENSORS && !is_sparse))
            continue;
        WFS_TRY(name_attribute(onnx, n));
        WFS_TRY(is_sparse ? add_sparse(onnx, &f, false) : wfs_onnx_add_tensor(onnx, &f));
    }
    WFS_TRY(onnx->file.result);
    bool has_numbers = n->is_constant ? !is_reference : n->is_classical && numbers[FLOATS].count;
    return has_numbers ? add_numbers(onnx, n, numbers) : 0;
}

static int read_node(wfs_onnx *onnx, const wfs_field *message, size_t depth)
{
    node n = {.depth = depth};
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, message, &f);) {
        if (wfs_field_is(&f, OUTPUT, WFS_WIRE_BYTES) && !n.output.number)
            n.output = f;
        if (f.type != WFS_WIRE_BYTES || (f.number != OPERATOR && f.number != DOMAIN))
            continue;
        WFS_TRY(wfs_protobuf_string(&onnx->file, &f, UINT8_MAX, &onnx->key));
        n.is_constant |= strcmp(onnx->key.data, "Constant") == 0;
        n.is_fill |= strcmp(onnx->key.data, "ConstantOfShape") == 0;
        n.is_classical |= strcmp(onnx->key.data, "ai.onnx.ml") == 0;
    }
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, message, &f);)
        if (wfs_field_is(&f, ATTRIBUTE, WFS_WIRE_BYTES))
            WFS_TRY(read_attribute(onnx, &n, &f));
    return onnx->file.result;
}

static int read_graph(wfs_onnx *onnx, const wfs_field *graph, size_t depth)
{
    if (depth > MAX_DEPTH)
        return wfs_builder_fail(onnx->file.builder, onnx->file.error,
                                "its graphs nest deeper than the limit of %d", MAX_DEPTH);
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, graph, &f);) {
        if (wfs_field_is(&f, NODE, WFS_WIRE_BYTES)) {
            WFS_TRY(read_node(onnx, &f, depth));
        } else if (wfs_field_is(&f, SPARSE_INITIALIZER, WFS_WIRE_BYTES)) {
            WFS_TRY(add_sparse(onnx, &f, true));
        } else if (wfs_field_is(&f, INITIALIZER, WFS_WIRE_BYTES)) {
            WFS_TRY(wfs_onnx_read_name(onnx, &f));
            onnx->naming = depth ? WFS_NAME_INNER : WFS_NAME_GIVEN;
            WFS_TRY(wfs_onnx_add_tensor(onnx, &f));
        }
    }
    return onnx->file.result;
}

/* A function has nodes, and a description of training has two graphs. */
static int read_appendix(wfs_onnx *onnx, const wfs_field *message)
{
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx->file, message, &f);) {
        if (message->number == FUNCTION && wfs_field_is(&f, FUNCTION_NODE, WFS_WIRE_BYTES))
            WFS_TRY(read_node(onnx, &f, 1));
        else if (message->number == TRAINING && f.number <= 2 && f.type == WFS_WIRE_BYTES)
            WFS_TRY(read_graph(onnx, &f, 1));
    }
    return onnx->file.result;
}

static int add_metadatum(wfs_onnx *onnx, const wfs_field *f)
{
    if (f->end - f->start > MAX_METADATUM)
        return wfs_builder_fail(onnx->file.builder, onnx->file.error,
                                "a string of metadata is over the limit of %s",
                                WFS_SIZE(MAX_METADATUM));
    wfs_slice key = wfs_slice_of(f->number == PRODUCER ? "producer_name" : "producer_version");
    if (f->number == PROPERTY) {
        WFS_TRY(wfs_onnx_read_pair(onnx, f, MAX_METADATUM));
        key = (wfs_slice){onnx->key.data, onnx->key.length};
    } else {
        WFS_TRY(wfs_protobuf_string(&onnx->file, f, MAX_METADATUM, &onnx->value));
    }
    WFS_AUTO(wfs_text) json = {0};
    wfs_text_json(&json, onnx->value.data, onnx->value.length);
    return json.failed ? wfs_fail_memory(onnx->file.error)
                       : wfs_builder_metadata(onnx->file.builder, key, json.data, onnx->file.error);
}

static int read_model(wfs_builder *builder, wfs_index *companions, wfs_error *error)
{
    WFS_AUTO(wfs_onnx) onnx = {{builder, {builder->source, WINDOW}, .error = error}, companions};
    wfs_field model = {.end = wfs_source_size(builder->source)};
    for (wfs_field f = {0}; wfs_protobuf_next(&onnx.file, &model, &f);) {
        if (f.type != WFS_WIRE_BYTES)
            continue;
        if (f.number == GRAPH)
            WFS_TRY(read_graph(&onnx, &f, 0));
        else if (f.number == FUNCTION || f.number == TRAINING)
            WFS_TRY(read_appendix(&onnx, &f));
        else if (!companions &&
                 (f.number == PRODUCER || f.number == PRODUCER_VERSION || f.number == PROPERTY))
            WFS_TRY(add_metadatum(&onnx, &f));
    }
    return onnx.file.result;
}

static int list_companions(wfs_source *source, const wfs_scope *scope, wfs_index *companions,
                           wfs_error *error)
{
    WFS_TRY(wfs_source_hold(source, error));
    int result = read_model(&(wfs_builder){.source = source}, companions, error);
    wfs_source_release(source);
    return result;
}

static int read_file(wfs_builder *builder, wfs_error *error)
{
    size_t first = builder->manifest->tensor_count;
    WFS_TRY(read_model(builder, NULL, error));
    wfs_builder_sort(builder, first);
    return 0;
}

const wfs_reader wfs_onnx_reader = {"onnx", recognises, read_file, claims, list_companions};

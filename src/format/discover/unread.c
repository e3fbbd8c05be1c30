#include "format/discover/unread.h"

#include <fnmatch.h>

#include "format/discover/siblings.h"

#define UNREAD ", which weightfs does not read; "
#define AS_SAFETENSORS " and save its arrays with safetensors.numpy.save_file"
#define HDF5                                                                                       \
    "Keras weights or another HDF5 file" UNREAD "open it with Keras or h5py," AS_SAFETENSORS
#define KERAS "a Keras model" UNREAD "load it with keras.saving.load_model," AS_SAFETENSORS
#define FLAX                                                                                       \
    "a Flax checkpoint" UNREAD "load it with flax.serialization.msgpack_restore," AS_SAFETENSORS
#define ORBAX "an Orbax checkpoint" UNREAD "restore it with orbax.checkpoint," AS_SAFETENSORS
#define TENSORFLOW                                                                                 \
    "a TensorFlow checkpoint" UNREAD "open it with tf.train.load_checkpoint," AS_SAFETENSORS
#define GRAPH "a TensorFlow model" UNREAD "convert it to ONNX with tf2onnx"
#define JOBLIB "a file of joblib's" UNREAD "load it with joblib," AS_SAFETENSORS
#define OLD_PICKLE "a pickle of protocol 0 or 1" UNREAD "load it, and save it with a later protocol"
#define PART                                                                                       \
    "a part of a GGUF file that was cut in pieces; join them in order, as with `cat X.gguf.part* " \
    "> X.gguf`"

static const struct {
    const char *pattern;
    const char *message;
    bool is_listed;
} names[] = {
    {"*.h5", HDF5, true},
    {"*.hdf5", HDF5, true},
    {"*.keras", KERAS, true},
    {"*.msgpack", FLAX, true},
    {"_CHECKPOINT_METADATA", ORBAX, true},
    {"_METADATA", ORBAX, true},
    {"manifest.ocdbt", ORBAX, false},
    {"*.data-00000-of-[0-9]*", TENSORFLOW, true},
    {"*.data-[0-9]*-of-[0-9]*", TENSORFLOW, false},
    {"*.index", TENSORFLOW, false},
    {"saved_model.pb", GRAPH, true},
    {"*.tflite", GRAPH, true},
    {"*.pb", GRAPH, false},
    {"*.gguf.part?(0)1of[0-9]*", PART, true},
    {"*.gguf.part[0-9]*of[0-9]*", PART, false},
    {"*.gguf-split-a", PART, true},
    {"*.gguf-split-?", PART, false},
};

static const char *match(const char *name, bool must_be_listed)
{
    for (size_t i = 0; i < WFS_COUNT(names); i++)
        if (fnmatch(names[i].pattern, name, FNM_CASEFOLD | FNM_EXTMATCH | FNM_PERIOD) == 0)
            return names[i].is_listed || !must_be_listed ? names[i].message : NULL;
    return NULL;
}

const char *wfs_unread_by_name(const char *name)
{
    return match(name, false);
}

const char *wfs_unread_by_content(const wfs_head *head)
{
    /* Flax writes a map, and each array as the extension 1, which starts with a triple. */
    bool is_map = head->length && (head->bytes[0] >> 4 == 8 || head->bytes[0] == 0xde);
    if (wfs_head_starts(head, "\x89HDF\r\n\x1a\n", 8))
        return HDF5;
    if (wfs_head_starts(head, "PK", 2))
        return wfs_head_has(head, "keras_version") ? KERAS : NULL;
    if (head->length >= 8 && memcmp(head->bytes + 4, "TFL3", 4) == 0)
        return GRAPH;
    if (wfs_head_starts(head, "\x80", 1))
        return wfs_head_has(head, "joblib.numpy_pickle") ? JOBLIB : NULL;
    if (is_map && wfs_head_has(head, "\x01\x93") && wfs_head_has(head, "float"))
        return FLAX;
    return wfs_head_has(head, "multiarray\n_reconstruct\n") || wfs_head_has(head, "ctorch._utils\n")
               ? OLD_PICKLE
               : NULL;
}

void wfs_unread_list(const char *directory, wfs_unread_visitor visit, void *context)
{
    WFS_AUTO(wfs_text) all = {0};
    if (wfs_names_read(directory, &all, NULL) < 0)
        return;
    for (size_t at = 0; at < all.length; at += strlen(all.data + at) + 1)
        if (match(all.data + at, true))
            visit(context, all.data + at, match(all.data + at, true));
}

#include "format/files/unread.h"

#include <fnmatch.h>

#include "base/path.h"
#include "format/io/tar.h"

#define AS_SAFETENSORS " and save its arrays with safetensors.numpy.save_file"
#define HDF5                                                                                       \
    "Keras weights or another HDF5 file" WFS_UNREAD "open it with Keras or h5py," AS_SAFETENSORS
#define KERAS "a Keras model" WFS_UNREAD "load it with keras.saving.load_model," AS_SAFETENSORS
#define FLAX                                                                                       \
    "a Flax checkpoint" WFS_UNREAD "load it with "                                                 \
    "flax.serialization.msgpack_restore," AS_SAFETENSORS
#define ORBAX "an Orbax checkpoint" WFS_UNREAD "restore it with orbax.checkpoint," AS_SAFETENSORS
#define TENSORFLOW                                                                                 \
    "a TensorFlow checkpoint" WFS_UNREAD "open it with tf.train.load_checkpoint," AS_SAFETENSORS
#define GRAPH "a TensorFlow model" WFS_UNREAD "convert it to ONNX with tf2onnx"
#define JOBLIB "a file of joblib's" WFS_UNREAD "load it with joblib," AS_SAFETENSORS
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

#define COMPRESSED(kind, command)                                                                  \
    "a file compressed with " kind WFS_UNREAD "decompress it with `" command                       \
    "`, or unpack it with `tar -xf` if it is a tar or a .nemo"
#define MAGIC(text)                                                                                \
    {                                                                                              \
        text, sizeof(text) - 1                                                                     \
    }

static const struct {
    wfs_slice magic;
    const char *message;
} starts[] = {
    {MAGIC("PK\3\4"), "a zip archive" WFS_UNREAD WFS_UNZIP},
    {MAGIC("\x1f\x8b\x08"), COMPRESSED("gzip", "gzip -dc FILE > OUT")},
    {MAGIC("BZh"), COMPRESSED("bzip2", "bzip2 -dc FILE > OUT")},
    {MAGIC("\3757zXZ\0"), COMPRESSED("xz", "xz -dc FILE > OUT")},
    {MAGIC("\x28\xb5\x2f\xfd"), COMPRESSED("zstd", "zstd -dc FILE > OUT")},
    {MAGIC("\x04\x22\x4d\x18"), COMPRESSED("lz4", "lz4 -dc FILE > OUT")},
    {MAGIC("7z\xbc\xaf\x27\x1c"), "a 7z archive" WFS_UNREAD "unpack it with `7z x`"},
    {MAGIC("Rar!\x1a\x07"), "a RAR archive" WFS_UNREAD "unpack it with `unrar x`"},
    /* torch's magic number, as those protocols spell it. */
    {MAGIC("L119547037146038801333356L"), WFS_UNREAD_OLD_PICKLE},
};

/* Those have no magic, so this goes by what they usually start with, or name. */
static bool is_old_pickle(const wfs_head *head)
{
    static const char *const openings[] = {"(dp",        "(lp", "}q", "]q", "ccollections\n",
                                           "ccopy_reg\n"};
    for (size_t i = 0; i < WFS_COUNT(openings); i++)
        if (wfs_head_starts(head, openings[i], strlen(openings[i])))
            return true;
    return wfs_head_has(head, "multiarray\n_reconstruct\n") ||
           wfs_head_has(head, "ctorch._utils\n");
}

const char *wfs_unread_wrapping(const wfs_head *head)
{
    for (size_t i = 0; i < WFS_COUNT(starts); i++)
        if (wfs_head_starts(head, starts[i].magic.bytes, starts[i].magic.length))
            return starts[i].message;
    if (wfs_head_starts(head, "\x80", 1))
        return NULL;
    if (wfs_is_tar(head))
        return WFS_UNREAD_TAR;
    return is_old_pickle(head) ? WFS_UNREAD_OLD_PICKLE : NULL;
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
    return NULL;
}

/* Whether a file of this name may hold weights, and yet be left out of the checkpoints. */
static bool is_suspect(const char *name)
{
    wfs_nomination nomination = wfs_secondary_nomination(name);
    return nomination == WFS_NOMINATED_BY_CONTENT || nomination == WFS_NOMINATED_UNLESS_FOREIGN ||
           fnmatch("*.@(zip|mar|tgz|gz|bz2|xz|zst|lz4|7z|rar)", name,
                   FNM_CASEFOLD | FNM_EXTMATCH | FNM_PERIOD) == 0;
}

static bool suggests_weights(const char *name)
{
    return fnmatch("*@(model|weights|checkpoint|ckpt|.safetensors.|.gguf.|.onnx.|.pt.|.pth.)*",
                   name, FNM_CASEFOLD | FNM_EXTMATCH) == 0;
}

static const char *sniff(wfs_store *store, const char *directory, const char *name)
{
    WFS_AUTOFREE char *path = wfs_path_join(directory, name);
    WFS_AUTOPTR(wfs_source) source = path ? wfs_store_find(store, path, NULL) : NULL;
    wfs_head head;
    if (!source || wfs_head_read(source, &head, NULL) < 0)
        return NULL;
    if (wfs_secondary_nomination(name) && wfs_head_claim(&head) != WFS_CLAIM_NONE)
        return NULL;
    const char *message = wfs_unread_by_content(&head);
    return message ? message : wfs_unread_wrapping(&head);
}

void wfs_unread_list(wfs_store *store, const char *directory, bool is_last_hope,
                     wfs_unread_visitor visit, void *context)
{
    WFS_AUTO(wfs_text) all = {0};
    if (wfs_store_list(store, directory, &all, NULL) < 0)
        return;
    for (size_t at = 0; at < all.length; at += strlen(all.data + at) + 1) {
        const char *name = all.data + at;
        const char *message = match(name, true);
        if (!message && is_suspect(name) && (is_last_hope || suggests_weights(name)))
            message = sniff(store, directory, name);
        if (message)
            visit(context, name, message);
    }
}

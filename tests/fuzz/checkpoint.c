/* Opens the input as the file FUZZ_FILE, describes it, and reads from its tensors.
 *
 * Content picks the reader, so the targets for the formats differ only in that name and in their
 * seeds. A file that names others finds them beside it. */
#include <fcntl.h>
#include <jansson.h>
#include <string.h>
#include <weightfs/weightfs.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "base/text.h"
#include "fuzz.h"

/* Zero strides make tensors far larger than their file, so only this much of each end is read. */
#define WINDOW 4099
#define MAX_TENSORS 32
#define SIXTEEN "0123456789abcdef"

static void check_json(wfs_checkpoint *checkpoint)
{
    wfs_error error;
    WFS_AUTOFREE char *text = wfs_checkpoint_json(checkpoint, &error);
    require(text != NULL, "an open checkpoint has a description");
    json_error_t problem;
    json_t *parsed = json_loads(text, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem);
    /* These are valid JSON that jansson cannot hold. */
    require(parsed || json_error_code(&problem) == json_error_null_byte_in_key ||
                json_error_code(&problem) == json_error_numeric_overflow,
            problem.text);
    json_decref(parsed);
}

static bool read_piece(wfs_checkpoint *checkpoint, wfs_piece piece)
{
    wfs_error error;
    if (wfs_copy_to_host(checkpoint, &piece, 1, NULL, NULL, &error) == 0)
        return true;
    require_message(error.message, sizeof(error.message));
    return false;
}

/* Over different bytes, so that one left unwritten shows as a difference. */
static void check_window(wfs_checkpoint *checkpoint, size_t index, uint64_t offset, uint64_t length)
{
    WFS_AUTOFREE char *own = memset(malloc(length), 1, length);
    WFS_AUTOFREE char *laid = memset(malloc(length), 2, length);
    uint64_t at = wfs_checkpoint_tensor(checkpoint, index)->layout_offset + offset;
    if (read_piece(checkpoint, (wfs_piece){index, offset, length, own}) &&
        read_piece(checkpoint, (wfs_piece){WFS_LAYOUT, at + 1, length - 1, laid + 1}))
        require(memcmp(own + 1, laid + 1, length - 1) == 0, "the layout holds the tensor's bytes");
}

static void check_tensors(wfs_checkpoint *checkpoint)
{
    uint64_t end = 0;
    for (size_t i = 0; i < wfs_checkpoint_count(checkpoint); i++) {
        const wfs_tensor *tensor = wfs_checkpoint_tensor(checkpoint, i);
        require(wfs_checkpoint_find(checkpoint, tensor->name, tensor->name_length) == (int64_t)i,
                "each tensor is found by its name");
        require(tensor->layout_offset >= end && wfs_within(tensor->layout_offset, tensor->size,
                                                           wfs_checkpoint_layout_size(checkpoint)),
                "tensors lie apart, inside the layout");
        end = tensor->layout_offset + tensor->size;
        uint64_t length = wfs_min(tensor->size, WINDOW);
        if (length && i < MAX_TENSORS) {
            check_window(checkpoint, i, 0, length);
            check_window(checkpoint, i, tensor->size - length, length);
        }
    }
}

static void copy_seed(const char *name)
{
    static char bytes[64 * WFS_KIB];
    WFS_AUTOFREE char *path = wfs_format("%s/companions/%s", getenv("FUZZ_SEEDS"), name);
    WFS_AUTOCLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, bytes, sizeof(bytes));
    require(size > 0, "FUZZ_SEEDS names the directory that seeds.py wrote");
    scratch_write(name, bytes, (size_t)size);
}

static wfs_engine *prepare(void)
{
    static const char second[] =
        "\x35\0\0\0\0\0\0\0{\"c\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[0,1]}}x";
    if (strstr(FUZZ_FILE, ".index.")) {
        scratch_write_model("model-00001-of-00002.safetensors");
        scratch_write("model-00002-of-00002.safetensors", second, sizeof(second) - 1);
    }
    if (strstr(FUZZ_FILE, ".metadata"))
        copy_seed("__0_0.distcp");
    if (strstr(FUZZ_FILE, ".derive.")) {
        copy_seed("quantised.safetensors");
        copy_seed("typed.gguf");
        copy_seed("config.json");
    }
    if (strstr(FUZZ_FILE, ".onnx"))
        scratch_write_model("w.data");
    if (strstr(FUZZ_FILE, "manifests/"))
        scratch_write_model("blobs/sha256-" SIXTEEN SIXTEEN SIXTEEN SIXTEEN);
    return wfs_engine_new("io=buffered", NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static wfs_engine *engine;
    engine = engine ? engine : prepare();
    wfs_error error;
    const char *path = scratch_write(FUZZ_FILE, data, size);
    wfs_checkpoint *checkpoint = wfs_checkpoint_open(engine, path, &error);
    if (!checkpoint) {
        require_message(error.message, sizeof(error.message));
        return 0;
    }
    check_json(checkpoint);
    check_tensors(checkpoint);
    wfs_checkpoint_close(checkpoint);
    return 0;
}

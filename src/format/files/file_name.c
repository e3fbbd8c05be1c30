#include "format/files/file_name.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "base/slice.h"
#include "base/text.h"

#define HEX_DIGITS 64

const char *wfs_checkpoint_extension(const char *name)
{
    static const char *const extensions[] = {".safetensors", ".sft",  ".gguf", ".pt", ".pth",
                                             ".bin",         ".ckpt", ".npy",  ".npz"};
    const char *dot = strrchr(name, '.');
    /* "._x" is the sidecar that macOS writes for x. */
    if (!dot || strncmp(name, "._", 2) == 0)
        return NULL;
    for (size_t i = 0; i < WFS_COUNT(extensions); i++)
        if (strcasecmp(dot, extensions[i]) == 0)
            return dot;
    return NULL;
}

static const struct secondary_extension {
    const char *extension;
    wfs_nomination nomination;
} secondary_extensions[] = {
    {".nemo", WFS_NOMINATED_BY_NAME},
    {".onnx", WFS_NOMINATED_BY_NAME},
    {".pt2", WFS_NOMINATED_BY_NAME},
    {".pth.tar", WFS_NOMINATED_UNLESS_FOREIGN},
    {".pt.tar", WFS_NOMINATED_UNLESS_FOREIGN},
    {".tar", WFS_NOMINATED_BY_CONTENT},
    {".pkl", WFS_NOMINATED_BY_CONTENT},
    {".pickle", WFS_NOMINATED_BY_CONTENT},
    {".jit", WFS_NOMINATED_BY_CONTENT},
    {".ptl", WFS_NOMINATED_BY_CONTENT},
    {".torchscript", WFS_NOMINATED_BY_CONTENT},
    {".bin", WFS_NOMINATED_BY_CONTENT},
    {WFS_DISTRIBUTED_HEAD, WFS_NOMINATED_BY_CONTENT},
};

static const struct secondary_extension *secondary_extension_of(const char *name)
{
    size_t length = strlen(name);
    for (size_t i = 0; strncmp(name, "._", 2) != 0 && i < WFS_COUNT(secondary_extensions); i++) {
        const char *extension = secondary_extensions[i].extension;
        if (length >= strlen(extension) &&
            !strcasecmp(name + length - strlen(extension), extension))
            return &secondary_extensions[i];
    }
    return NULL;
}

/* Whether the files in the real path DIRECTORY are Ollama's manifests. */
static bool has_manifests(const char *directory)
{
    size_t length = strlen(directory);
    for (int up = 0; up < 3; up++) {
        const char *slash = memrchr(directory, '/', length);
        if (!slash)
            return false;
        length = (size_t)(slash - directory);
    }
    return wfs_slice_ends((wfs_slice){directory, length}, "/manifests");
}

bool wfs_ollama_is_blob(const char *name)
{
    const size_t prefix = strlen("sha256-");
    return (!strncmp(name, "sha256-", prefix) || !strncmp(name, "sha256:", prefix)) &&
           strspn(name + prefix, "0123456789abcdef") == HEX_DIGITS && !name[prefix + HEX_DIGITS];
}

wfs_nomination wfs_secondary_nomination(const char *name)
{
    const struct secondary_extension *found = secondary_extension_of(name);
    if (found)
        return found->nomination;
    return wfs_ollama_is_blob(name) ? WFS_NOMINATED_BY_CONTENT : WFS_NOT_NOMINATED;
}

size_t wfs_stem_length(const char *name)
{
    const struct secondary_extension *secondary = secondary_extension_of(name);
    const char *extension = secondary ? secondary->extension : wfs_checkpoint_extension(name);
    return strlen(name) - (extension ? strlen(extension) : 0);
}

bool wfs_is_candidate(const char *name)
{
    char ignored[NAME_MAX + 1];
    return wfs_checkpoint_extension(name) || wfs_secondary_nomination(name) ||
           wfs_index_name(name, ignored) || wfs_derivation_name(name, ignored) ||
           wfs_packed_name(name, ignored);
}

bool wfs_is_named_weights(const char *name)
{
    const char *extension = wfs_checkpoint_extension(name);
    if (extension && strcasecmp(extension, ".bin") == 0)
        return strcasestr(name, "model") != NULL;
    return extension || wfs_secondary_nomination(name) > WFS_NOMINATED_BY_CONTENT;
}

bool wfs_is_manifest(const char *directory, const char *name)
{
    return name[0] != '.' && !strchr(name, '/') && has_manifests(directory) &&
           !wfs_is_candidate(name) && !wfs_has_suffix(name, ".json");
}

bool wfs_is_named_safetensors(const char *name)
{
    const char *extension = wfs_checkpoint_extension(name);
    return extension && (!strcasecmp(extension, ".safetensors") || !strcasecmp(extension, ".sft"));
}

bool wfs_packed_name(const char *name, char original[NAME_MAX + 1])
{
    size_t stem = wfs_sub_sat(strlen(name), strlen(WFS_PACKED_SUFFIX));
    if (stem > NAME_MAX || strcmp(name + stem, WFS_PACKED_SUFFIX) != 0)
        return false;
    *(char *)mempcpy(original, name, stem) = '\0';
    return wfs_is_named_safetensors(original);
}

bool wfs_derivation_name(const char *name, char checkpoint[NAME_MAX + 1])
{
    static const char suffix[] = ".derive.json";
    size_t stem = wfs_sub_sat(strlen(name), strlen(suffix));
    /* "." and ".." can name nothing. */
    if (stem <= strspn(name, ".") || stem > NAME_MAX || strcasecmp(name + stem, suffix) != 0 ||
        strncmp(name, "._", 2) == 0)
        return false;
    *(char *)mempcpy(checkpoint, name, stem) = '\0';
    return true;
}

bool wfs_index_name(const char *name, char checkpoint[NAME_MAX + 1])
{
    size_t length = strlen(name);
    if (wfs_derivation_name(name, checkpoint) || length > NAME_MAX || length < 5 ||
        strcasecmp(name + length - 5, ".json") != 0)
        return false;
    for (const char *at = name; (at = strcasestr(at, ".index.")); at++) {
        char stem[NAME_MAX + 1];
        *(char *)mempcpy(stem, name, (size_t)(at - name)) = '\0';
        const char *extension = wfs_checkpoint_extension(stem);
        if (!extension)
            continue;
        const char *variant = at + strlen(".index");
        char *out = mempcpy(checkpoint, stem, (size_t)(extension - stem));
        out = mempcpy(out, variant, (size_t)(name + length - 5 - variant));
        memcpy(out, extension, strlen(extension) + 1);
        return true;
    }
    return false;
}

static bool parse_numbering(const char *name, const char *of, wfs_numbering *numbering)
{
    const char *first = of;
    while (first > name && isdigit((unsigned char)first[-1]))
        first--;
    const char *second = of + strlen("-of-");
    size_t total_digits = strspn(second, "0123456789");
    if (first == of || first == name || first[-1] != '-' || of - first > 9 || total_digits == 0 ||
        total_digits > 9)
        return false;
    wfs_numbering found = {.start = (size_t)(first - 1 - name),
                           .length = (size_t)(second + total_digits - (first - 1)),
                           .digits = (int)(of - first),
                           .number = (uint32_t)strtoul(first, NULL, 10),
                           .total = (uint32_t)strtoul(second, NULL, 10)};
    if (found.total == 0 || found.total > WFS_MAX_SHARDS || found.number > found.total)
        return false;
    *numbering = found;
    return true;
}

bool wfs_shard_name(const char *name, wfs_numbering *numbering, char checkpoint[NAME_MAX + 1])
{
    bool found = false;
    for (const char *of = name; (of = strstr(of, "-of-")); of++)
        found |= parse_numbering(name, of, numbering);
    if (found)
        snprintf(checkpoint, NAME_MAX + 1, "%.*s%s", (int)numbering->start, name,
                 name + numbering->start + numbering->length);
    return found;
}

bool wfs_rank_file_name(const char *name, wfs_rank_file *file)
{
    if (strncmp(name, "shard-", strlen("shard-")) != 0)
        return false;
    const char *rank = name + strlen("shard-");
    size_t digits = strspn(rank, "0123456789");
    wfs_numbering numbering;
    char checkpoint[NAME_MAX + 1];
    if (!digits || digits > 9 || rank[digits] != '-' ||
        !wfs_shard_name(rank + digits + 1, &numbering, checkpoint) ||
        strcasecmp(checkpoint, WFS_JOINED_NAME) != 0)
        return false;
    if (file)
        *file = (wfs_rank_file){(uint32_t)strtoul(rank, NULL, 10), numbering};
    return true;
}

bool wfs_is_training_state(const char *name)
{
    static const char *const words[] = {"optimizer",    "optim_state", "scheduler",
                                        "rng_state",    "scaler",      "training_args",
                                        "random_state", "sampler",     "latest_train_state"};
    for (size_t i = 0; i < WFS_COUNT(words); i++) {
        const char *found = strcasestr(name, words[i]);
        /* At the start of a word only: "upscaler" and "resampler" are models. */
        if (found && (found == name || !isalpha((unsigned char)found[-1])))
            return true;
    }
    return false;
}

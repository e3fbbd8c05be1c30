#!/usr/bin/env bats
# Checkpoints that other programs wrote give the bytes that the safetensors package reads, to tools
# that know nothing of weightfs.

load helpers

extract() {
    need_python safetensors
    python "$BATS_TEST_DIRNAME/extract.py" expected "$@"
}

# Mounts the whole Hugging Face cache, and sets SERVED to the directory of the model's tensors.
mount_model() {
    need_model "$1"
    local cache=${SNAPSHOT%/models--*}
    extract "$SNAPSHOT/model.safetensors"
    mount_weights "$cache"
    SERVED=mnt/tensors${SNAPSHOT#"$cache"}/model.safetensors
}

# Each of these compares $SERVED with expected/.

listing_agrees() {
    diff <(ls expected) <(ls "$SERVED")
    diff <(cd expected && stat -c '%n %s %F' -- *) <(cd "$SERVED" && stat -c '%n %s %F' -- *)
}

checksums_agree() {
    (cd expected && sha256sum -- *) >sums
    (cd "$SERVED" && sha256sum --check --quiet) <sums
}

copies_agree() {
    mkdir untarred
    tar -C "$SERVED" -cf - . | tar -C untarred -xf -
    diff -r expected untarred
    rsync -a "$SERVED/" synced
    diff -r expected synced
    same "$(rsync -a --itemize-changes "$SERVED/" synced)" ""
}

# parts_agree NAME: a tensor of at least 16 KiB.
parts_agree() {
    local a=expected/$1 b=$SERVED/$1
    cmp <(dd if="$a" bs=1021 skip=3 count=9) <(dd if="$b" bs=1021 skip=3 count=9)
    cmp <(dd if="$a" bs=4k skip=1 count=2) <(dd if="$b" bs=4k skip=1 count=2 iflag=direct)
    same "$(od -t f4 -j 4092 -N 64 "$b")" "$(od -t f4 -j 4092 -N 64 "$a")"
    cmp "$a" "$b"
}

memmaps_agree() {
    need_python numpy
    python - "$SERVED" "$1" <<'END'
import json, os, sys
import numpy as np
from safetensors import safe_open

with safe_open(sys.argv[2], "numpy") as reference:
    assert reference.keys()
    for name in reference.keys():
        path = os.path.join(sys.argv[1], name)
        dtype = {"F32": "<f4", "I64": "<i8"}[os.getxattr(path, "user.weightfs.dtype").decode()]
        shape = tuple(json.loads(os.getxattr(path, "user.weightfs.shape")))
        array = np.memmap(path, dtype, "r", shape=shape)
        assert array.ctypes.data % 4096 == 0, name
        assert np.array_equal(array, reference.get_tensor(name)), name
END
}

@test "all-MiniLM-L6-v2, straight from the Hugging Face cache, reads right with every tool" {
    mount_model sentence-transformers/all-MiniLM-L6-v2
    local name=embeddings.word_embeddings.weight
    parts_agree $name
    listing_agrees
    diff -r expected "$SERVED"
    checksums_agree
    copies_agree
    memmaps_agree "$SNAPSHOT/model.safetensors"
    run -0 getfattr -d "$SERVED/$name"
    contains "$output" 'user.weightfs.dtype="F32"' 'user.weightfs.shape="[30522,384]"'
}

@test "gpt2, whose data is not aligned, reads right from the Hugging Face cache" {
    mount_model openai-community/gpt2
    (($(attribute source_offset "$SERVED/wte.weight") % 4 != 0))
    parts_agree wte.weight
    memmaps_agree "$SNAPSHOT/model.safetensors"
    listing_agrees
    diff -r expected "$SERVED"
    rm -r expected
}

@test "a checkpoint that MLX wrote reads right with every tool" {
    need_python mlx
    python - <<'END'
import mlx.core as mx

mx.random.seed(1)
tensors = {"big": mx.random.normal((301, 33)), "scalar": mx.array(1.5)}
for name in "bool_ uint8 int8 uint16 int16 float16 bfloat16 uint32 int32 int64 uint64".split():
    tensors[name] = mx.random.randint(0, 100, (3, 7)).astype(getattr(mx, name))
mx.save_safetensors("src/model.safetensors", tensors)
END
    extract src/model.safetensors
    mount_weights
    SERVED=mnt/tensors/model.safetensors
    same "$(meta model.safetensors 'any(.tensors[].source_offset; . % 2 == 1)')" true
    parts_agree big
    listing_agrees
    diff -r expected $SERVED
    checksums_agree
    copies_agree
    same "$(attribute dtype $SERVED/bfloat16) $(attribute shape $SERVED/scalar)" "BF16 []"
}

@test "the corpus's safetensors files give the recorded dtypes, shapes and checksums" {
    need_corpus
    mount_weights "$CORPUS/files"
    local checkpoint count=0
    while read -r checkpoint; do
        same "$(meta "$checkpoint" '[.tensors[] | [.name, .dtype, .shape]] | sort')" \
            "$(jq -c --arg c "$checkpoint" '.[$c] | to_entries |
                map([.key, .value.dtype, .value.shape]) | sort' "$CORPUS/expected.json")"
        count=$((count + 1))
    done < <(jq -r 'keys[] | select(endswith(".safetensors"))' "$CORPUS/expected.json")
    ((count > 0))
    jq -r 'to_entries[] | select(.key | endswith(".safetensors")) | .key as $c | .value |
        to_entries[] | "\(.value.sha256)  mnt/tensors/\($c)/\(.key)"' "$CORPUS/expected.json" |
        sha256sum --check --quiet --strict
}

@test "every dtype of safetensors is served at its exact size" {
    write 'write("src/m.safetensors", {name: tensor(name, (3, 4), name) for name in BITS})'
    extract src/m.safetensors
    mount_weights
    diff -r expected mnt/tensors/m.safetensors
    same "$(meta m.safetensors 'all(.tensors[]; .name == .dtype)')" true
    same "$(meta m.safetensors .warnings | grep -c unknown)" 0
}

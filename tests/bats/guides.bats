#!/usr/bin/env bats
# Runs the examples of docs/guides as they stand there, but with the CPU in place of a GPU.

load helpers

NORM=model.norm.weight
TUNED=model.layers.0.mlp.up_proj.weight

setup_file() {
    need_python numpy gguf
    python "$BATS_TEST_DIRNAME/tiny_llama.py" "$BATS_FILE_TMPDIR/models"
}

setup() {
    umask 022
    cd "$BATS_TEST_TMPDIR" && cp -r "$BATS_FILE_TMPDIR/models" .
}

mount_models() {
    need_mount
    eval "$(example mounting "Mount checkpoints as files")"
}

need_package() {
    export PYTHONPATH=$BUILD/src/python
    python -c 'import weightfs' || skip "this Python cannot import the build's package"
}

# Gives the test a service of its own, which ends when its socket is removed.
own_service() {
    export WEIGHTFS_SOCKET=$BATS_TEST_TMPDIR/service.sock
}

weightfs() {
    # That runs in the background, and must not outlast a test that fails.
    [[ $1 != --serve ]] || exec timeout 60 weightfs "$@"
    (unset -f weightfs && mount_weights "$@")
}

# example GUIDE HEADING [N]: the Nth block of code under the heading that names its language.
example() {
    awk -v heading="$2" -v wanted="${3:-1}" '
        /^```/ { fenced = !fenced; code = here && /^```[a-z]/ && ++count == wanted; next }
        !fenced && sub(/^#+ /, "") { here = $0 == heading }
        code { gsub(/cuda:0/, "cpu"); print; found = 1 }
        END { if (!found) print "no_such_example" }' "$TOP/docs/guides/$1.md"
}

# shows GUIDE HEADING STATUS: the command after "$ " prints the lines below it, but for any "...".
shows() {
    local shown
    mapfile -t shown < <(example "$1" "$2" | sed 's/^[$] //; s/^[.][.][.]//')
    ((${#shown[@]} > 1))
    run "-$3" eval "${shown[0]}"
    contains "$output" "${shown[@]:1}"
}

state() {
    weightfsctl status --json | jq --compact-output "$1"
}

# dtypes PATH: those that its tensors have.
dtypes() {
    weightfsctl ls --json "$1" | jq --compact-output '[.tensors[].dtype] | unique'
}

@test "guide: an unmodified program, and the mounted Hugging Face cache" {
    need_mount
    need_python transformers accelerate
    need_model sentence-transformers/all-MiniLM-L6-v2
    PATH=$(python -c 'import sys; print(sys.prefix)')/bin:$PATH
    eval "$(example run "Speed up a program without editing it")" &>printed
    contains "$(<printed)" "22713216 parameters on cpu" "accelerated nothing"
    contains "$(weightfsctl ls "${SNAPSHOT%/snapshots/*}")" "104 tensors"
    eval "$(example mounting "Mount the Hugging Face cache")" >printed
    contains "$(<printed)" /pooler.dense.bias
}

@test "guide: load from Python" {
    need_python torch
    need_package
    {
        example loading "Load tensors"
        example loading "Load part of a checkpoint"
        example loading "Go through a model that does not fit in memory"
        echo 'print(len(layer), {t.dtype for t in layer.values()}, half["lm_head.weight"].shape)'
    } | python - >printed
    contains "$(<printed)" "12 tensors," "$TUNED " "9 {torch.bfloat16} torch.Size([48, 64])"
}

@test "guide: inspect, compare and verify" {
    shows inspecting "List the models in a directory" 0
    shows inspecting "List the tensors" 0
    shows inspecting "Look at the values" 0
    shows inspecting "Compare two checkpoints" 1
    shows inspecting "Verify a download" 0
    eval "$(example inspecting "Look at the values" 2)"
    cmp <(tail -c 256 norm.npy) <(tail -c 256 models/base/model.safetensors)
}

@test "guide: convert and edit" {
    local edit="Rename, drop, replace or cast tensors"
    eval "$(example editing "Convert a checkpoint")"
    weightfsctl diff models/base out.safetensors

    mkdir models/edited
    example editing "$edit" >models/edited/model.safetensors.derive.json
    eval "$(example editing "$edit" 2)" >printed
    contains "$(<printed)" " layers.0.mlp.up_proj.weight" "11 tensors"
    same "$(dtypes edited.safetensors)" '["F16"]'

    mkdir models/quantised models/plain
    cp models/base/model-q8_0.gguf models/quantised
    example editing "Dequantise a model" >models/plain/model.safetensors.derive.json
    same "$(dtypes models/plain)" '["BF16","F32"]'
}

@test "guide: edit a GGUF" {
    example editing "Change a GGUF's chat template" >models/base/chat.gguf.derive.json
    weightfsctl export models/base/chat.gguf chat.gguf
    contains "$(weightfsctl ls --json chat.gguf | jq .metadata)" "for m in messages"
    example editing "Convert a GGUF to F16" >models/base/f16.gguf.derive.json
    weightfsctl export models/base/f16.gguf f16.gguf
    same "$(dtypes f16.gguf)" '["F16","F32"]'
}

@test "guide: pack and unpack" {
    eval "$(example packing "Store a model in less space")"
    [[ -f packed/model.safetensors.packed ]]
    diff -r models/base restored
    eval "$(example packing "Store only what a training step changed")"
    [[ -f step/weightfs-base.txt ]]
}

@test "guide: find which tensors a fine-tune changed" {
    mount_models
    run -1 eval "$(example mounting "Find which tensors a fine-tune changed")"
    same "${#lines[@]}" 1
    contains "$output" "$TUNED differ"
}

@test "guide: hash or extract one tensor" {
    mount_models
    eval "$(example mounting "Hash or extract one tensor")" >printed
    tail -c 256 models/base/model.safetensors >expected
    contains "$(<printed)" "$(sha256sum <expected | cut -c -64)" 'dtype="F32"' 'shape="[64]"'
    cmp norm.bin expected
    python -c 'import numpy; numpy.load("norm.npy").tofile("values")'
    cmp values expected
}

@test "guide: measure a GGUF's quantisation error" {
    mount_models
    example mounting "Measure a GGUF's quantisation error" | python - >errors
    same "$(wc -l <errors)" "$(meta base/model-q8_0.gguf '.tensors | length')"
    # Q8_0 loses about 0.5% of normally distributed values, and the norms are not quantised.
    same "$(awk '/norm/ ? $1 != 0 : $1 < 0.003 || $1 > 0.008' errors)" ""
}

@test "guide: restart a program without reloading" {
    need_package
    own_service
    eval "$(example sharing "Restart a program without reloading")" >printed 3>&-
    same "$(grep -c 'serving 12 tensors' printed)" 2
    same "$(state .counters.loads)" 1
}

@test "guide: swap one model for another" {
    own_service
    eval "$(example sharing "Load ahead of time, and free the memory")" 3>&-
    same "$(state '[.counters.evictions, .resident[].checkpoint]')" \
        "[1,\"$PWD/models/tuned/model.safetensors\"]"
}

@test "guide: a service for containers" {
    need_root
    eval "$(example containers "Run the service on the host or in a sidecar")" 3>&-
    same "$(WEIGHTFS_SOCKET=sockets weightfsctl status --json | jq -c '[.resident[].kept]')" "[true]"
    kill $!
    wait $!
    same "$(ls sockets)" service-1.sock.reserved
}

@test "guide: containers with a mount" {
    need_root
    mount_models
    local tensor=weights/tensors/base/model.safetensors/$NORM host
    host=$(example containers "Share a mount with containers")
    eval "$host"
    eval "$(example containers "Share a mount with containers" 2)" >printed
    contains "$(<printed)" "$(sha256sum <"shared/$tensor" | cut -c -64)"

    # A container that is already running sees the mount come back.
    mkfifo -m 666 started restarted
    contained sh -c "echo >started; read -r _ <restarted; cat inside/$tensor" >seen 3>&- &
    read -r <started
    unmount shared/weights
    eval "$(tail -n 1 <<<"$host")"
    echo >restarted
    wait $!
    cmp seen "mnt/${tensor#weights/}"
}

#!/usr/bin/env bats
# Runs the commands of docs/recipes.md, as they stand there.

load helpers

NORM=model.norm.weight
TUNED=model.layers.0.mlp.up_proj.weight

setup_file() {
    need_python numpy gguf
    python "$BATS_TEST_DIRNAME/tiny_llama.py" "$BATS_FILE_TMPDIR/models"
}

setup() {
    need_mount
    umask 022
    cd "$BATS_TEST_TMPDIR" && cp -r "$BATS_FILE_TMPDIR/models" .
    export DEVICE=cpu
    eval "$(recipe Recipes)"
}

weightfs() {
    # That runs in the background, and must not outlast a test that fails.
    [[ $1 != --serve ]] || exec timeout 60 weightfs "$@"
    (unset -f weightfs && mount_weights "$@")
}

# recipe HEADING [N]: the Nth block of sh or Python under the heading.
recipe() {
    awk -v heading="$1" -v wanted="${2:-1}" '
        /^```/ { fenced = !fenced; code = here && /^```(sh|python)$/ && ++count == wanted; next }
        !fenced && sub(/^#+ /, "") { here = $0 == heading }
        code { print; found = 1 }
        END { if (!found) print "no_such_recipe" }' "$TOP/docs/recipes.md"
}

state() {
    weightfsctl status --json mnt | jq --compact-output "$1"
}

@test "recipe: start from the Hugging Face cache" {
    need_python transformers accelerate
    need_model sentence-transformers/all-MiniLM-L6-v2
    PATH=$(python -c 'import sys; print(sys.prefix)')/bin:$PATH
    eval "$(recipe "Start from the Hugging Face cache")" &>printed
    contains "$(<printed)" "22713216 parameters on cpu" "accelerated nothing"
    eval "$(recipe "Start from the Hugging Face cache" 2)" >printed
    contains "$(<printed)" "104 tensors" /pooler.dense.bias
}

@test "recipe: find which tensors a fine-tune changed" {
    run -1 eval "$(recipe "Find which tensors a fine-tune changed")"
    same "${#lines[@]}" 1
    contains "$output" "$TUNED differ"
    run -1 eval "$(recipe "Find which tensors a fine-tune changed" 2)"
    contains "${lines[0]}" "$TUNED: relative L2"
    contains "${lines[1]}" "1 different"
}

@test "recipe: hash or extract one tensor" {
    eval "$(recipe "Hash or extract one tensor")" >printed
    tail -c 256 models/base/model.safetensors >expected
    contains "$(<printed)" "$(sha256sum <expected | cut -c -64)" 'dtype="F32"' 'shape="[64]"'
    cmp norm.bin expected
    python -c 'import numpy; numpy.load("norm.npy").tofile("values")'
    cmp values expected
}

@test "recipe: measure a GGUF's quantisation error" {
    recipe "Measure a GGUF's quantisation error" | python - >errors
    same "$(wc -l <errors)" "$(meta base/model-q8_0.gguf '.tensors | length')"
    # Q8_0 loses about 0.5% of normally distributed values, and the norms are not quantised.
    same "$(awk '/norm/ ? $1 != 0 : $1 < 0.003 || $1 > 0.008' errors)" ""
}

@test "recipe: restart a server without reloading" {
    export PYTHONPATH=$BUILD/src/python
    python -c 'import weightfs' || skip "this Python cannot import the build's package"
    eval "$(recipe "Restart a server without reloading")" >printed
    same "$(grep -c 'serving 12 tensors' printed)" 2
    same "$(state .counters.loads)" 1
}

@test "recipe: swap between models" {
    eval "$(recipe "Swap between models")"
    same "$(state '[.counters.evictions, .resident[].checkpoint]')" '[1,"tuned/model.safetensors"]'
}

@test "recipe: use it from containers" {
    need_root
    eval "$(recipe "Use it from containers")" 3>&-
    same "$(WEIGHTFS_SOCKET=sockets weightfsctl status --json | jq -c '[.resident[].kept]')" "[true]"
    kill $!
    wait $!
    same "$(ls sockets)" service-1.sock.reserved
}

@test "recipe: containers with a mount" {
    need_root
    local tensor=weights/tensors/base/model.safetensors/$NORM host
    host=$(recipe "With a mount")
    eval "$host"
    eval "$(recipe "With a mount" 2)" >printed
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

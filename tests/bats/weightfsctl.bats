#!/usr/bin/env bats
# weightfsctl's ls, check and status, and how every command takes its arguments.

load helpers

M=model.safetensors

@test "ls lists dtypes, sizes, shapes and names without a mount" {
    checkpoint src/$M w:BF16:32,32 b:F32:4
    run -0 weightfsctl ls src/$M
    same "$(tr -s ' ' <<<"$output")" "BF16 2.0 KiB [32,32] w
F32 16 B [4] b
2 tensors, 2.0 KiB"
}

@test "ls takes a shard, an index, a directory, or any place in a mount" {
    write 'write_shards("src", [{"a": tensor()}, {"b": tensor()}])'
    mount_weights
    local path
    for path in src src/$M.index.json src/model-00002-of-00002.safetensors mnt mnt/tensors \
        mnt/tensors/$M mnt/meta/$M.json; do
        diff <(weightfsctl ls --json "$path") mnt/meta/$M.json
    done
}

@test "among several checkpoints, model.safetensors is chosen or else they are listed" {
    checkpoint src/one.safetensors a
    checkpoint src/two.safetensors b
    run -1 weightfsctl stats src
    contains "$output" "one.safetensors, two.safetensors"
    checkpoint src/$M c
    same "$(weightfsctl ls --json src | jq -r '.tensors[].name')" c
}

@test "check exits with 0 for a warning, and with 1 for a fault anywhere below" {
    checkpoint src/$M w
    echo >>src/$M
    run -0 weightfsctl check src
    contains "$output" "ok, 1 tensor" "warning:" "trailing bytes"
    checkpoint src/sub/$M w
    truncate -s -1 src/sub/$M
    run -1 weightfsctl check src
    contains "$output" FAILED "src/sub/$M: truncated"
    mount_weights
    run -1 --separate-stderr weightfsctl check --json mnt
    same "$(jq -c '[.checkpoints[] | [(.warnings | length), .error != null]]' <<<"$output")" \
        "[[1,false],[0,true]]"
}

@test "a path with no checkpoint is a fault that names it" {
    run -1 weightfsctl check src
    contains "$output" "src: it holds no checkpoint"
    run -1 weightfsctl ls absent
    contains "$output" absent "No such file"
}

@test "status names the mount and counts what was read" {
    checkpoint src/$M w:U8:100000
    mount_weights
    cat mnt/tensors/$M/w >/dev/null
    same "$(weightfsctl status --json mnt | jq -c '[.source, .mountpoint, .counters.read_bytes]')" \
        "[\"$PWD/src\",\"$PWD/mnt\",100000]"
    run -0 weightfsctl status mnt/tensors
    contains "$output" "$PWD/src" "read path" "Nothing is resident"
    WEIGHTFS_SOCKET=src run -0 weightfsctl status src
    contains "$output" "No service is running"
    run -1 weightfsctl status absent
    contains "$output" "No such file"
}

@test "without a GPU, files work and a GPU request says why it cannot" {
    export CUDA_VISIBLE_DEVICES=
    checkpoint src/$M w
    mount_weights
    run -1 weightfsctl bench mnt
    [[ $output =~ CUDA|GPU ]]
    cmp mnt/tensors/$M/w <(tail -c 16 src/$M)
}

@test "wrong usage exits with 2 and says what is wrong" {
    local case
    for case in ":give a command" "dance src:no such command" "ls:takes one path" \
        "ls src src:takes one path" "ls --colour src:no such option" "ls --force src:does not take" \
        "load src --device:needs a value" "load src --device tpu:tpu"; do
        # shellcheck disable=SC2086  # several arguments
        run -2 weightfsctl ${case%:*}
        contains "$output" "${case#*:}" --help
    done
}

@test "output that cannot be written is a fault" {
    checkpoint src/$M w
    run -1 sh -c 'weightfsctl ls src >/dev/full'
    contains "$output" "No space left"
}

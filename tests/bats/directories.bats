#!/usr/bin/env bats
# Which files of a directory form a checkpoint: shards, indexes, variants, links and Hub caches.

load helpers

M=model.safetensors
ONE="model-00001-of-00002.safetensors"
TWO="model-00002-of-00002.safetensors"
INDEX=src/$M.index.json

shards() {
    checkpoint "src/$ONE" a
    checkpoint "src/$TWO" b
}

# index TENSOR=FILE...
index() {
    jq -n '{weight_map: [$ARGS.positional[] | split("=") | {(.[0]): .[1]}] | add}' --args "$@" \
        >$INDEX
}

# comes_from TENSOR FILE: of a checkpoint that has one tensor, or this one last.
comes_from() {
    cmp "mnt/tensors/$M/$1" <(tail -c 16 "src/$2")
}

# hub_file REVISION NAME HASH: links the name to a blob, as the Hub's client does.
hub_file() {
    mkdir -p "src/models--x--y/snapshots/$1"
    ln -s "../../blobs/$3" "src/models--x--y/snapshots/$1/$2"
}

@test "shards with an index are one checkpoint" {
    shards
    index a="$ONE" b="$TWO"
    mount_weights
    same "$(names mnt/tensors)" $M
    same "$(names mnt/tensors/$M)" "a b"
    comes_from a "$ONE"
    comes_from b "$TWO"
    same "$(meta $M '.files[]')" "$(realpath "src/$ONE" "src/$TWO" $INDEX)"
}

@test "a complete numbered set needs no index" {
    shards
    mount_weights
    same "$(names mnt/tensors/$M) $(meta $M .warnings)" "a b []"
}

@test "a stale index, none of whose files exist, earns a warning" {
    shards
    index a=model-00001-of-00001.safetensors
    mount_weights
    same "$(names mnt/tensors): $(names mnt/tensors/$M)" "$M: a b"
    contains "$(meta $M '.warnings[]')" $INDEX stale
}

@test "the index decides about a name that is in two shards" {
    SEED=1 checkpoint "src/$ONE" a y x
    SEED=2 checkpoint "src/$TWO" b x y
    index a="$ONE" b="$TWO" x="$ONE" y="$TWO"
    mount_weights
    same "$(names mnt/tensors/$M)" "a b x y"
    comes_from x "$ONE"
    comes_from y "$TWO"
}

@test "a file that the index leaves out is a checkpoint of its own" {
    shards
    checkpoint src/consolidated.safetensors a b
    index a="$ONE"
    mount_weights
    same "$(names mnt/tensors)" "consolidated.safetensors $TWO $M"
    same "$(names mnt/tensors/$M)" a
}

@test "an index may have a BOM, CRLF, a wrong total_size and shards without numbers" {
    checkpoint src/first.safetensors a
    checkpoint src/sub/second.safetensors b
    printf '%s\r\n' $'\xef\xbb\xbf{' '"metadata": {"total_size": 1e99},' \
        '"weight_map": {"a": "first.safetensors", "b": "sub/second.safetensors"}}' >$INDEX
    mount_weights
    same "$(names mnt/tensors)" "$M sub"
    comes_from a first.safetensors
    comes_from b sub/second.safetensors
}

@test "variants and diffusers subfolders are separate checkpoints" {
    shards
    checkpoint src/model.fp16-00001-of-00002.safetensors c
    checkpoint src/model.fp16-00002-of-00002.safetensors d
    checkpoint src/unet/x-00001-of-00002.fp16.safetensors e
    checkpoint src/unet/x-00002-of-00002.fp16.safetensors f
    checkpoint src/unet/x.safetensors g
    checkpoint src/vae/part.safetensors h
    echo '{"weight_map": {"h": "part.safetensors"}}' >src/vae/x.safetensors.index.fp16.json
    mount_weights
    same "$(cd mnt/tensors && find . -type f | sort | xargs)" "./model.fp16.safetensors/c \
./model.fp16.safetensors/d ./$M/a ./$M/b ./unet/x.fp16.safetensors/e ./unet/x.fp16.safetensors/f \
./unet/x.safetensors/g ./vae/x.fp16.safetensors/h"
}

@test "a real name wins over a made-up one, which ends in ~HASH" {
    shards
    checkpoint src/$M real
    mount_weights
    same "$(names mnt/tensors/$M)" real
    [[ $(names mnt/tensors) =~ ^$M\ ($M~[0-9a-f]{16})$ ]]
    same "$(names "mnt/tensors/${BASH_REMATCH[1]}")" "a b"
}

@test "the content picks the reader, whatever the extension and its case" {
    local name
    for name in a.bin b.GGUF c.sft d.SafeTensors e.pt; do
        checkpoint src/$name w
    done
    mount_weights
    same "$(names mnt/tensors)" "a.bin b.GGUF c.sft d.SafeTensors e.pt"
    same "$(jq -r .format mnt/meta/* | sort -u)" safetensors
}

@test "sidecars, a .bin of no known format, pipes and other files are not checkpoints" {
    checkpoint src/$M w
    echo sidecar >src/._$M
    echo "some other program's data" >src/tokenizer.bin
    echo {} >src/config.json
    mkfifo src/pipe.safetensors
    mount_weights
    same "$(names mnt/tensors) $(names mnt/meta)" "$M $M.json"
    same "$(<daemon.log)" ""
}

@test "a Hub cache appears without blobs, grouped by the names of its links" {
    local repository=src/models--x--y
    checkpoint $repository/blobs/1111 a
    checkpoint $repository/blobs/2222 b
    echo partial >$repository/blobs/3333.incomplete
    mkdir -p $repository/.no_exist/abc
    touch $repository/.no_exist/abc/$M
    hub_file abc "$ONE" 1111
    hub_file abc "$TWO" 2222
    mount_weights
    same "$(cd mnt/meta && find . -type f)" "./models--x--y/snapshots/abc/$M.json"
    [[ ! -e mnt/tensors/models--x--y/blobs ]]
    cmp mnt/tensors/models--x--y/snapshots/abc/$M/b <(tail -c 16 $repository/blobs/2222)
}

@test "links appear as their targets, and cycles are left out" {
    checkpoint elsewhere/real.safetensors w
    mkdir src/sub
    ln -s ../elsewhere src/directory
    ln -s ../elsewhere/real.safetensors src/$M
    ln -s .. src/sub/up
    ln -s . src/sub/here
    ln -s loop src/loop
    ln -s ../src elsewhere/back
    mount_weights
    same "$(cd mnt/tensors && find . -mindepth 1 -printf '%P:%y\n' | sort | xargs)" \
        "directory/real.safetensors/w:f directory/real.safetensors:d directory:d $M/w:f $M:d sub:d"
}

@test "a missing shard is named, with an index" {
    checkpoint "src/$ONE" a
    index a="$ONE" b="$TWO"
    refused $M "$TWO" missing
}

@test "a missing shard is named, without an index" {
    checkpoint "src/$TWO" b
    refused $M "$ONE" missing
}

@test "one broken shard hides the whole checkpoint" {
    shards
    truncate -s -1 "src/$TWO"
    refused $M "$TWO" truncated
    run ! cat mnt/tensors/$M/a
}

@test "a dangling link is named" {
    ln -s ../blobs/gone src/$M
    refused $M "$M: a dangling link"
}

@test "an indexed tensor that no shard has is named" {
    shards
    index a="$ONE" b="$TWO" ghost="$TWO"
    refused $M "tensor ghost" "no shard has it"
}

@test "a name in two shards without an index is named" {
    checkpoint "src/$ONE" a twin
    checkpoint "src/$TWO" b twin
    refused $M "tensor twin" "$ONE" "$TWO"
}

@test "an index that names an absolute path is refused" {
    checkpoint outside.safetensors a
    index a="$PWD/outside.safetensors"
    refused $M "\"$PWD/outside.safetensors\" is refused"
}

@test "an index that names a path with .. is refused" {
    checkpoint outside.safetensors a
    mkdir src/sub
    index a=sub/../../outside.safetensors
    refused $M '"sub/../../outside.safetensors" is refused'
}

@test "an index that is a Git LFS pointer says so" {
    shards
    echo "version https://git-lfs.github.com/spec/v1" >$INDEX
    refused $M $INDEX "git lfs pull"
}

#!/usr/bin/env bats
# Single safetensors files as people really have them: served, or refused with the cause.

load helpers

M=m.safetensors
A='"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}'
B='"b":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}'

# raw HEADER [DATA]
raw() {
    python -c 'import sys, stwriter; stwriter.write_raw(*sys.argv[1:3], sys.argv[3].encode())' \
        src/$M "$1" "${2:-}"
}

# served NAME=BYTES...
served() {
    local file found=()
    mount_weights
    for file in "mnt/tensors/$M"/*; do
        found+=("${file##*/}=$(<"$file")")
    done
    same "${found[*]}" "$*"
}

warns() {
    contains "$(meta $M '.warnings[]')" "$PWD/src/$M" "$@"
    contains "$(<daemon.log)" "$@"
}

@test "an unpadded header, odd offsets and null metadata give the exact bytes" {
    raw '{"__metadata__":null,'"$A"',"ww":{"dtype":"F32","shape":[1],"data_offsets":[2,6]}}' aawxyz
    served a=aa ww=wxyz
    same "$(meta $M '[.warnings, .metadata, .tensors[1].source_offset]')" '[[],{},137]'
}

@test "empty tensors and scalars are served" {
    raw '{"e":{"dtype":"F32","shape":[3,0],"data_offsets":[0,0]},
          "s":{"dtype":"U16","shape":[],"data_offsets":[0,2]}}' xy
    served e= s=xy
    same "$(meta $M '[.warnings, .tensors[].shape]')" '[[],[3,0],[]]'
}

@test "a header of {} is a checkpoint without tensors" {
    raw '{}'
    mount_weights
    same "$(ls -A mnt/tensors/$M)" ""
    same "$(meta $M '[.error, .tensors]')" '[null,[]]'
}

@test "JSON order need not be data order, and white space may come first" {
    raw $' \n\t'"{$B,$A}" aabb
    served a=aa b=bb
    same "$(meta $M .warnings)" '[]'
}

@test "a file that begins like a pickle or a zip is still safetensors" {
    write 'for name, length in ("pickle", 0x0280), ("zip", 0x4B50):
    write_raw(f"src/{name}.safetensors", """{'"$A"'}""".ljust(length), b"aa")'
    same "$(head -c 2 src/zip.safetensors)" PK
    mount_weights
    same "$(cat mnt/tensors/{pickle,zip}.safetensors/a)" aaaa
}

@test "trailing bytes are served with a warning" {
    raw "{$A}" aaxyz
    served a=aa
    warns "3 trailing bytes"
}

@test "holes are served with a warning" {
    raw "{$B}" ..bb
    served b=bb
    warns holes
}

@test "NUL padding is served with a warning" {
    write "write_raw('src/$M', b'{$A}' + bytes(5), b'aa')"
    served a=aa
    warns NUL
}

@test "metadata that is not strings is served with a warning" {
    raw '{"__metadata__":{"s":"x","n":7,"o":{"k":[true]},"nan":NaN},'"$A}" aa
    served a=aa
    warns "not strings"
    same "$(meta $M .metadata)" '{"s":"x","n":7,"o":{"k":[true]},"nan":"NaN"}'
}

@test "an unknown dtype is raw bytes under its own name, with a warning" {
    raw '{"q":{"dtype":"F3_NEW","shape":[8],"data_offsets":[0,3]}}' xyz
    served q=xyz
    warns F3_NEW
    same "$(attribute dtype mnt/tensors/$M/q)" F3_NEW
}

@test "a Git LFS pointer says to run git lfs pull" {
    printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 9\n' 0 >src/$M
    refused $M "Git LFS pointer" "git lfs pull"
}

@test "an HTML page is called a failed download" {
    echo '<!DOCTYPE html><html><body>401</body></html>' >src/$M
    refused $M HTML "failed download"
}

@test "an empty file is called a failed download" {
    touch src/$M
    refused $M "empty file" "failed download"
}

@test "a header of zeros is called a failed download" {
    truncate -s 1M src/$M
    refused $M zeros "failed download"
}

@test "truncated data gives the expected and the actual size" {
    checkpoint src/$M a:U8:1000 b:U8:1000 c:U8:1000
    local size
    size=$(stat -c %s src/$M)
    truncate -s 1500 src/$M
    refused $M truncated "$size" 1500
}

@test "a file cut anywhere is called truncated" {
    write 'whole = write("whole", {"a": tensor()}).read_bytes()
for n in range(1, len(whole)):
    Path(f"src/{n}.safetensors").write_bytes(whole[:n])'
    mkdir src/more
    mount_weights
    same "$(jq '.error | contains("truncated")' mnt/meta/*.json | sort -u)" true
}

@test "a name that is twice in one header is named" {
    raw "{$A,${B/b/a}}" aabb
    refused $M "name a appears twice"
}

@test "overlapping tensors are named" {
    raw "{$A,${B/2,4/1,3}}" abc
    refused $M "tensor b overlaps tensor a"
}

@test "a size unlike the shape's names the tensor" {
    raw "{$A,${B/U8/F32}}" aabb
    refused $M "tensor b" "need 8 bytes, but it has 2"
}

@test "a shape that overflows names the tensor" {
    raw "{${A/\[2\]/[4294967296,4294967296]}}" aa
    refused $M "tensor a" overflows
}

@test "an offset that overflows names the tensor" {
    raw "{${A/0,2/18446744073709551613,18446744073709551615}}" aa
    refused $M "tensor a" overflows
}

@test "a damaged header says where" {
    raw "{$A $B}" aabb
    refused $M "comma was expected at byte 61"
}

@test "a header over 100,000,000 bytes is refused" {
    write "Path('src/$M').write_bytes(struct.pack('<Q', 100_000_001) + b'{')"
    truncate -s 101M src/$M
    refused $M "over the limit of 100000000"
}

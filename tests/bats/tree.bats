#!/usr/bin/env bats
# The tree as a file system: names, attributes, reading, mapping, and refusing every change.

load helpers

M=model.safetensors
T=mnt/tensors/$M

# Mounts a checkpoint whose last tensor, w, is also in the plain file called expected.
mount_example() {
    checkpoint src/$M odd:U8:3 empty:F32:0,4 w:BF16:700,1001
    tail -c $((700 * 1001 * 2)) src/$M >expected
    mount_weights src mnt "$@"
}

@test "the mount has four views, and mirrors the directories of SOURCE" {
    checkpoint src/a/b/$M w
    mount_weights
    same "$(names mnt)" "aligned meta npy tensors"
    [[ -f mnt/tensors/a/b/$M/w && -f mnt/meta/a/b/$M.json ]]
    run ! ls mnt/tensors/a/b/$M/absent
    contains "$output" "No such file"
    same "$(findmnt --noheadings --output FSTYPE mnt)" fuse.weightfs
}

@test "awkward tensor names are escaped, and the exact name is an attribute" {
    write "write('src/$M', {n: tensor() for n in ['', '..', '-rf', 'a/b', '50%', 'x\\n\\0', 'é ü']})"
    mount_weights
    same "$(names $T)" "% %2Drf %2E. 50%25 a%2Fb x%0A%00 é ü"
    same "$(attribute name $T/a%2Fb)" a/b
    cmp <(attribute name $T/x%0A%00) <(printf 'x\n\0')
    same "$(meta $M '.tensors[] | select(.name == "..") | .file')" %2E.
}

@test "names over 251 bytes are cut between characters, and stay apart" {
    write "write('src/$M', {n: tensor() for n in ['x' * 251, '€' * 100 + 'a', '€' * 100 + 'b']})"
    mount_weights
    local cut=("$T"/€*)
    same ${#cut[@]} 2
    [[ ${cut[0]##*/} =~ ^(€){78}~[0-9a-f]{16}$ ]]
    [[ -f $T/$(printf 'x%.0s' {1..251}) ]]
    [[ $(attribute name "${cut[0]}") =~ ^(€){100}[ab]$ ]]
}

@test "attributes give a tensor's dtype, shape and place in its source" {
    mount_example
    local offset=$(($(stat -c %s src/$M) - $(stat -c %s expected)))
    same "$(getfattr -d $T/w | sed 1d)" "user.weightfs.dtype=\"BF16\"
user.weightfs.name=\"w\"
user.weightfs.shape=\"[700,1001]\"
user.weightfs.source=\"$PWD/src/$M\"
user.weightfs.source_offset=\"$offset\""
    same "$(attribute format $T)" safetensors
    run ! attribute colour $T/w
    contains "$output" "No such attribute"
}

@test "meta/ has the documented members" {
    mount_example
    same "$(meta $M keys_unsorted)" \
        '["format","version","files","metadata","warnings","error","tensors"]'
    same "$(meta $M '.tensors[0] | keys_unsorted')" \
        '["index","name","file","dtype","shape","size","source","source_offset","layout_offset"]'
    same "$(meta $M '[.tensors[] | [.index, .name, .size, .layout_offset]]')" \
        '[[0,"odd",3,0],[1,"empty",0,256],[2,"w",1401400,256]]'
    [[ $(meta $M .version) =~ ^[0-9a-f]{16}$ ]]
    same "$(stat -c %s mnt/meta/$M.json)" "$(wc -c <mnt/meta/$M.json)"
}

@test "mtime, owner and mode follow the source, so a copy is editable" {
    checkpoint src/$M w
    touch -d '2020-02-03 04:05:06.789' src/$M
    chmod 640 src/$M
    ((EUID != 0)) || chown 1234:5678 src/$M
    mount_weights
    same "$(stat -c '%y %u:%g %a' $T/w)" "$(stat -c '%y %u:%g %a' src/$M)"
    same "$(stat -c %a $T)" 750
    cp -r $T copy
    same "$(stat -c %A copy copy/w | cut -c 2-3 | xargs)" "rw rw"
}

@test "inode numbers are distinct, and the same from one mount to the next" {
    checkpoint src/sub/$M w
    mount_example
    find mnt -printf '%i %p\n' | sort >first
    same "$(cut -d ' ' -f 1 first | uniq -d)" ""
    unmount
    mount_weights
    same "$(stat -c '%i %n' $T/w)" "$(grep " $T/w$" first)"
    diff first <(find mnt -printf '%i %p\n' | sort)
}

@test "reads at any offset give the right bytes, in every io mode" {
    local io
    for io in auto buffered direct; do
        mount_example -o io=$io
        python - $T/w <<'END'
import os, random, sys

expected = open("expected", "rb").read()
fd = os.open(sys.argv[1], os.O_RDONLY)
chance = random.Random(1)
for offset in [len(expected) + n for n in (-1, 0, 1)] + chance.sample(range(len(expected)), 100):
    length = chance.randrange(1 << chance.randrange(1, 21))
    assert os.pread(fd, length, offset) == expected[offset : offset + length], (offset, length)
END
        dd if=$T/w bs=1M iflag=direct status=none | cmp - expected
        cmp $T/empty /dev/null
        unmount
    done
}

@test "mmap works, shared and private" {
    mount_example
    python - $T/w <<'END'
import mmap, sys

expected = open("expected", "rb").read()
with open(sys.argv[1], "rb") as file:
    shared = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    private = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
private[:5] = b"hello"
assert private[:] == b"hello" + expected[5:]
assert shared[:] == expected
END
    cmp $T/w expected
}

@test "a directory of many tensors is listed whole, each name once" {
    write "write('src/$M', {f'layers.{n}.weight': tensor(shape=[n % 5]) for n in range(5000)})"
    mount_weights
    diff <(find $T -type f -printf '%f %s\n' | sort) \
        <(seq 0 4999 | awk '{ print "layers." $1 ".weight", $1 % 5 }' | sort)
}

@test "statfs answers, with nothing free" {
    mount_example
    same "$(stat --file-system -c '%l %a' mnt)" "255 0"
    df mnt
}

@test "every change gets EROFS" {
    mount_example
    local change
    for change in "touch $T/new" "touch $T/w" "mkdir mnt/new" "rm -f $T/w" "rmdir $T" \
        "mv $T/w $T/v" "chmod 777 $T/w" "truncate -s 0 $T/w" "ln $T/w $T/v" "ln -s w $T/v" \
        "mkfifo $T/v" "setfattr -n user.x -v y $T/w" "setfattr -x user.weightfs.name $T/w" \
        "dd if=/dev/null of=$T/w conv=notrunc"; do
        # shellcheck disable=SC2086  # a command and its arguments
        run ! $change
        contains "$change: $output" "Read-only file system"
    done
    cmp $T/w expected
}

@test "a mountpoint inside SOURCE is left out" {
    checkpoint $M w
    ln -s mnt/tensors inward
    mount_weights . mnt
    same "$(names mnt/tensors)" "$M src"
    cmp $T/w <(tail -c 16 $M)
}

@test "SOURCE may be one file, one shard or an index" {
    write 'write_shards("src", [{"a": tensor()}, {"b": tensor()}])'
    checkpoint src/other.safetensors c
    checkpoint src/sub/$M d
    local source
    for source in other.safetensors:other.safetensors/c "$M.index.json:$M/a $M/b" \
        "model-00002-of-00002.safetensors:$M/a $M/b"; do
        mount_weights "src/${source%:*}"
        same "$(find mnt/tensors -type f -printf '%P\n' | sort | xargs)" "${source#*:}"
        unmount
    done
}

@test "SOURCE and MOUNTPOINT may have spaces and commas" {
    checkpoint "my models, v2/$M" w
    mkdir "on,here"
    mount_weights "my models, v2" "on,here"
    cmp "on,here/tensors/$M/w" <(tail -c 16 "my models, v2/$M")
}

@test "a question about the time of birth is answered" {
    checkpoint src/m.safetensors w:U8:16
    mount_weights
    same "$(timeout 30 stat -c '%s %w' mnt/tensors/m.safetensors/w)" "16 -"
}

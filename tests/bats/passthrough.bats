#!/usr/bin/env bats
# Passthrough and -o preload. Where there is no passthrough, the daemon must give the same bytes.

load helpers

M=model.safetensors
T=mnt/tensors/$M

# state FILTER: asks jq about the status of mnt.
state() {
    weightfsctl status --json mnt | jq --raw-output --compact-output "$1"
}

# state_is FILTER VALUE
state_is() {
    same "$(state "$1")" "$2"
}

# Judged from the outside, so that a daemon which wrongly gives up passthrough fails the tests.
has_passthrough() {
    local capabilities
    capabilities=0x$(awk '/^CapEff/ { print $2 }' /proc/self/status)
    nm --dynamic "$BUILD/src/fs/weightfs" | grep -q fuse_session_custom_io &&
        ((capabilities >> 21 & 1)) && grep -q ' 4294967295$' /proc/self/uid_map &&
        grep -qw fuse_passthrough_open /proc/kallsyms
}

need_passthrough() {
    has_passthrough || skip "passthrough needs libfuse 3.14, Linux 6.9 and CAP_SYS_ADMIN"
}

bypassed_where_possible() {
    if has_passthrough; then
        state_is .counters.reads 0
    else
        state_is '.counters.reads > 0' true
    fi
}

mapped() {
    python -c 'import mmap, sys
sys.stdout.buffer.write(mmap.mmap(0, 0, access=mmap.ACCESS_READ))' <"$1"
}

# every_way_gives FILE EXPECTED
every_way_gives() {
    cmp "$1" "$2"
    mapped "$1" | cmp - "$2"
    dd if="$1" iflag=direct bs=1M status=none | cmp - "$2"
}

@test "status says which way reads take, and why" {
    mount_weights src mnt -o preload
    if has_passthrough; then
        contains "$(state .read_path)" "passthrough for" preloaded
    else
        contains "$(state .read_path)" "through the daemon: " passthrough "preload has no effect"
    fi
}

@test "an unchanged file bypasses the daemon where there is passthrough" {
    write "write('src/$M', {'w': tensor('F32', [100001])}, misalign=0)"
    mount_weights
    every_way_gives mnt/aligned/$M src/$M
    bypassed_where_possible
}

@test "a preloaded tensor bypasses the daemon where there is passthrough" {
    checkpoint src/$M empty:U8:0 w:U8:5000001
    tail -c 5000001 src/$M >w
    mount_weights src mnt -o preload
    every_way_gives $T/w w
    cmp <(tail -c +4097 mnt/npy/$M/w.npy) w
    cmp $T/empty /dev/null
    bypassed_where_possible
}

@test "without preload, tensors and realigned files go through the daemon" {
    checkpoint src/$M w:F32:1000
    mount_weights
    cat $T/w mnt/aligned/$M >both
    state_is '[.counters.read_bytes, .resident]' "[$(stat -c %s both),[]]"
}

@test "a tensor is preloaded once, is counted, and stays while it is open" {
    need_passthrough
    checkpoint src/$M w:U8:1048576
    mount_weights src mnt -o preload
    exec 5<$T/w
    seq 40 | xargs -P 8 -I{} cmp -i "0:$(attribute source_offset $T/w)" $T/w src/$M
    weightfsctl evict --all mnt
    state_is '[.counters.loads, .devices[0].active, .resident[].checkpoint]' \
        "[1,1048576,\"tensors/$M/w\"]"
    exec 5<&-
    eventually state_is '.resident[0].holders' '[]'
    weightfsctl evict --all mnt
    state_is .devices[0].active 0
}

@test "within host_limit, closed tensors make way and open ones do not" {
    need_passthrough
    checkpoint src/$M a:U8:1048576 b:U8:1048576
    tail -c 1048576 src/$M >b
    mount_weights src mnt -o preload,host_limit=1536K
    exec 5<$T/a 6<$T/b
    state_is '[.resident[].checkpoint]' "[\"tensors/$M/a\"]"
    exec 5<&-
    eventually state_is '.resident[0].holders' '[]'
    # There is room now, but every open of b must use the mode of the one that is still open.
    cmp $T/b b
    state_is '[.counters.read_bytes, .counters.loads]' '[1048576,1]'
    exec 6<&-
    is_b_preloaded() {
        cmp $T/b b && state_is '[.resident[].checkpoint]' "[\"tensors/$M/b\"]"
    }
    eventually is_b_preloaded
}

@test "preloaded tensors leave descriptors for the sources" {
    write "write('src/$M', {f'{n:03}': tensor(seed=n) for n in range(300)})"
    (ulimit -n 128 && mount_weights src mnt -o preload)
    cmp <(cat $T/*) <(tail -c 4800 src/$M)
    bypassed_where_possible
}

@test "a preloaded tensor keeps its version, and the next open gets the new one" {
    checkpoint src/$M w
    tail -c 16 src/$M >old
    mount_weights src mnt -o preload,refresh=1000
    exec 5<$T/w
    SEED=2 checkpoint next w
    mv next src/$M
    cmp $T/w <(tail -c 16 src/$M)
    cmp - old <&5
    exec 5<&-
}

@test "an open unchanged file follows changes in place" {
    printf 'first' >src/notes.txt
    mount_weights src mnt -o refresh=0.05
    exec 5<mnt/aligned/notes.txt
    shows() {
        same "$(python -c 'import os; print(os.fstat(5).st_size, os.pread(5, 99, 0).decode())')" "$1"
    }
    shows "5 first"
    printf ' and more' >>src/notes.txt
    eventually shows "14 first and more"
    printf 'FIRST' 1<>src/notes.txt
    eventually shows "14 FIRST and more"
    truncate -s 3 src/notes.txt
    eventually shows "3 FIR"
    exec 5<&-
}

@test "a SOURCE on overlayfs has passthrough too" {
    need_passthrough
    mkdir lower upper
    echo text >lower/notes.txt
    mount -t overlay -o lowerdir=lower:upper overlay src || skip "cannot mount an overlay"
    mount_weights
    cmp mnt/aligned/notes.txt lower/notes.txt
    state_is .counters.reads 0
}

@test "without CAP_SYS_ADMIN the daemon serves everything, and status says so" {
    need_passthrough
    checkpoint src/$M w
    exec 5<>/dev/fuse
    mount -i -t fuse.weightfs -o fd=5,rootmode=40000,user_id=0,group_id=0 weightfs mnt
    setpriv --bounding-set -sys_admin weightfs src /dev/fd/5 -o preload 2>daemon.log 3>&-
    exec 5<&-
    cmp $T/w <(tail -c 16 src/$M)
    state_is '[.counters.reads, .resident]' '[1,[]]'
    contains "$(state .read_path)" "through the daemon" CAP_SYS_ADMIN
}

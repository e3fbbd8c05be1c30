#!/usr/bin/env bats
# Each test is a promise of SECURITY.md about other users, under the same name.

load helpers

ALICE=4001
BOB=4002

# Bats' own directories may be closed to other users, and so may the build.
setup() {
    need_root
    need_mount
    chmod a+x "$BATS_RUN_TMPDIR" "${BATS_TEST_TMPDIR%/*}" "$BATS_TEST_TMPDIR"
    umask 022
    cd "$BATS_TEST_TMPDIR" && mkdir src mnt
    cp "$BUILD"/src/{fs/weightfs,ctl/weightfsctl,lib/libweightfs.so.0} .
    export LD_LIBRARY_PATH=$PWD${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    checkpoint src/open.safetensors w
}

# as USER COMMAND...
as() {
    setpriv --reuid "$1" --regid "$1" --clear-groups "${@:2}"
}

share() {
    mount_weights src mnt -o allow_other,refresh=0.05,socket="$PWD/socket"
    as $BOB cat mnt/tensors/open.safetensors/w >/dev/null
}

# closed_to USER CHECKPOINT: in every view and to every request, even just after root has read it.
closed_to() {
    local path
    for path in "tensors/$2/w" "npy/$2/w.npy" "meta/$2.json" "aligned/${3:-$2}"; do
        cat "mnt/$path" >/dev/null
        run ! as "$1" cat "mnt/$path"
        contains "$output" "Permission denied"
    done
    run ! as "$1" getfattr -n user.weightfs.shape "mnt/tensors/$2/w"
    run -1 as "$1" ./weightfsctl ls "mnt/tensors/$2"
    run -1 as "$1" ./weightfsctl load --device cpu "mnt/tensors/$2"
}

@test "mounts are private by default" {
    mount_weights
    run ! as $BOB ls mnt
    contains "$output" "Permission denied"
}

@test "owners and modes carry over" {
    checkpoint src/hers.safetensors w
    chown $ALICE src/hers.safetensors
    chmod 600 src/hers.safetensors
    share
    closed_to $BOB hers.safetensors
    as $ALICE cat mnt/tensors/hers.safetensors/w >/dev/null
}

@test "a closed directory stays closed" {
    checkpoint src/private/m.safetensors w
    chmod 700 src/private
    share
    closed_to $BOB private/m.safetensors
}

@test "the strictest shard decides" {
    checkpoint src/m-00001-of-00002.safetensors v
    checkpoint src/m-00002-of-00002.safetensors w
    chmod 600 src/m-00002-of-00002.safetensors
    share
    closed_to $BOB m.safetensors m-00002-of-00002.safetensors
    run ! as $BOB cat mnt/tensors/m.safetensors/v
}

@test "the ACL that an NFS server makes of a mode closes nothing" {
    ! grep -q '__[at]san_init' weightfs || skip "a sanitizer's library must be loaded before any other"
    checkpoint src/named.safetensors w
    LD_PRELOAD=$BUILD/tests/faulty/libnfsacl.so share
    closed_to $BOB named.safetensors
}

@test "an ACL is never widened" {
    checkpoint src/m.safetensors w
    checkpoint src/sub/m.safetensors w
    setfacl -m u:$BOB:- src/m.safetensors src/sub || skip "this file system has no ACLs"
    share
    closed_to $BOB m.safetensors
    closed_to $BOB sub/m.safetensors
}

@test "a link lends no rights" {
    checkpoint vault/inner/m.safetensors w
    chmod 700 vault
    ln -s ../vault/inner/m.safetensors src/m.safetensors
    ln -s ../vault/inner src/directory
    share
    closed_to $BOB m.safetensors
    closed_to $BOB directory/m.safetensors
}

@test "an index lends no rights" {
    checkpoint src/private/part.safetensors w
    chmod 700 src/private
    echo '{"weight_map": {"w": "private/part.safetensors"}}' >src/m.safetensors.index.json
    share
    closed_to $BOB m.safetensors private/part.safetensors
}

@test "a derivation lends no rights" {
    checkpoint src/private/m.safetensors w
    checkpoint src/secret.safetensors w
    chmod 700 src/private
    chmod 600 src/secret.safetensors
    local name path
    for name in a:private b:private/m.safetensors c:secret.safetensors d:c.safetensors \
        e:private/../open.safetensors f:open.safetensors g:open.safetensors; do
        path=src/${name%:*}.safetensors.derive.json
        echo '{"version": 1, "steps": [{"add": "'"${name#*:}"'"}]}' >"$path"
    done
    chmod 600 src/f.safetensors.derive.json
    share
    as $BOB cat mnt/aligned/g.safetensors >/dev/null
    for name in a b c d e f; do closed_to $BOB $name.safetensors; done
}

@test "a closed directory above SOURCE counts for links only" {
    mkdir -m 700 home
    mv src home/src
    checkpoint home/m.safetensors w
    ln -s ../m.safetensors home/src/m.safetensors
    ln -s "$PWD/home/src/open.safetensors" home/src/within.safetensors
    mount_weights home/src mnt -o allow_other
    as $BOB cat mnt/tensors/{open,within}.safetensors/w >/dev/null
    closed_to $BOB m.safetensors
}

@test "a chmod takes effect" {
    checkpoint src/m.safetensors w
    share
    as $BOB cat mnt/tensors/m.safetensors/w >/dev/null
    chmod 600 src/m.safetensors
    sleep 0.3
    closed_to $BOB m.safetensors
}

@test "only the mounting user or root evicts" {
    share
    weightfsctl load --device cpu mnt
    run -1 as $BOB ./weightfsctl evict mnt
    run -1 as $BOB ./weightfsctl evict --all mnt
    same "$(weightfsctl status --json mnt | jq '.resident | length')" 1
}

@test "an ordinary user can mount" {
    local user=65534 # nobody: fusermount3 wants a user with a name
    chown $user . mnt
    # A libfuse that is not the system's may lie where that user cannot read.
    cp "$(ldd "$BUILD/src/fs/weightfs" | awk '/libfuse3/ { print $3 }')" .
    # Distributions open /dev/fuse to all, but containers may not; so this namespace gets its own.
    unshare --mount bash -ec "mkdir dev && mount -t tmpfs none dev
        cp -a /dev/fuse dev/fuse && chmod 666 dev/fuse && mount --bind dev/fuse /dev/fuse
        setpriv --reuid $user --regid $user --clear-groups sh -ec '
            LD_LIBRARY_PATH=$PWD ./weightfs src mnt -o socket=$PWD/socket
            trap \"fusermount3 -u mnt\" EXIT
            ./weightfsctl load --device cpu mnt
            cat mnt/tensors/open.safetensors/w >got'" 3>&-
    cmp got <(tail -c 16 src/open.safetensors)
}

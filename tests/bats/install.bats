#!/usr/bin/env bats
# What `meson install` gives, used from outside the checkout.

load helpers

setup_file() {
    export ROOT=$BATS_FILE_TMPDIR/root
    meson install -C "$BUILD" --no-rebuild --quiet --destdir "$ROOT"
    PREFIX=$ROOT$(meson introspect --buildoptions "$BUILD" |
        jq -r '.[] | select(.name == "prefix").value')
    LIBDIR=$(dirname "$(find "$PREFIX" -name libweightfs.so)")
    export PREFIX LIBDIR
}

# completions WORD...: what bash offers for the last word.
completions() {
    # shellcheck disable=SC2016  # for the inner shell
    bash -c '. "$PREFIX/share/bash-completion/completions/$1"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMP_LINE=${*/= /=}
        COMP_LINE=${COMP_LINE/ = /=} COMP_POINT=${#COMP_LINE}
        "_$1" "$1" "${@: -1}" "${@: -2:1}"
        echo "${COMPREPLY[*]}"' - "$@"
}

code_size() {
    size "$1" | awk 'NR == 2 { print $1 }'
}

@test "the installed programs mount and list a checkpoint" {
    checkpoint src/model.safetensors w
    PATH=$PREFIX/bin:/usr/bin:/bin mount_weights
    cmp mnt/tensors/model.safetensors/w <(tail -c 16 src/model.safetensors)
    run -0 "$PREFIX/bin/weightfsctl" ls mnt
    contains "$output" "1 tensor"
}

@test "what weightfsctl run preloads is installed where it looks, with the library beside it" {
    local directory=$LIBDIR/weightfs
    same "$("$PREFIX/bin/weightfsctl" run printenv PYTHONPATH | cut -d : -f 1)" "$(realpath "$directory")"
    cmp "$directory/$HOSTTYPE/libweightfs-run.so" "$BUILD/src/preload/libweightfs-run.so"
    ls "$directory"/{safetensors_hook,share_hook,sitecustomize}.py
    cmp "$directory/libweightfs.so.0" "$LIBDIR/libweightfs.so"
}

@test "nothing made for the tests is installed" {
    same "$(find "$ROOT" -name 'libcuda*' -o -name 'test_*' -o -name '*.a')" ""
}

@test "the library is versioned, and exports exactly the pinned symbols" {
    contains "$(readelf --dynamic "$LIBDIR/libweightfs.so")" "soname: [libweightfs.so.0]"
    diff "$BATS_TEST_DIRNAME/symbols.txt" <(nm --dynamic --defined-only "$LIBDIR/libweightfs.so" |
        awk '$2 != "A" && !/@WEIGHTFS_PRIVATE_/ { print $3 }' | sort)
    diff <(cut -d @ -f 1 "$BATS_TEST_DIRNAME/symbols.txt" | sort) \
        <(grep -hoP '^WFS_API .*?\K\bwfs_\w+(?=\()' "$PREFIX"/include/weightfs/*.h | sort)
}

@test "the programs use the library, and each is well under its size" {
    local program
    for program in "$PREFIX"/bin/*; do
        same "$(realpath "$(ldd "$program" | awk '/libweightfs/ { print $3 }')")" \
            "$(realpath "$LIBDIR/libweightfs.so")"
        (($(code_size "$program") * 2 < $(code_size "$LIBDIR/libweightfs.so")))
    done
}

@test "a program refuses the library of another build" {
    local program
    mkdir other
    # The same names, in the node that other objects give.
    "$TOP/src/lib/add-private-node" "$TOP/src/lib/libweightfs.map" /dev/null >other.map
    nm --dynamic --defined-only --without-symbol-versions "$LIBDIR/libweightfs.so" |
        awk '$3 ~ /^wfs_/ { print "char " $3 ";" }' |
        cc -shared -fPIC -Wl,--version-script=other.map -o other/libweightfs.so.0 -x c -
    for program in weightfs weightfsctl; do
        LD_LIBRARY_PATH=other run -1 "$PREFIX/bin/$program" --version
        contains "$output" "other/libweightfs.so.0: version \`WEIGHTFS_PRIVATE_" "not found"
    done
}

@test "no name of ours is looked up from inside the library, or copied out of it" {
    same "$(readelf --relocs --wide "$LIBDIR/libweightfs.so" | grep ' wfs_')" ""
    same "$(readelf --relocs --wide "$PREFIX"/bin/* | grep '_COPY .* wfs_')" ""
}

@test "each header compiles by itself as strict C99" {
    local header
    for header in "$PREFIX"/include/weightfs/*.h; do
        cc -std=c99 -pedantic -Wall -Wextra -Werror -fsyntax-only -I "$PREFIX/include" \
            -x c - <<<"#include <weightfs/${header##*/}>"
    done
}

@test "the C example of the docs builds with pkg-config alone, and runs" {
    if ldd "$LIBDIR/libweightfs.so" | grep -q 'lib[at]san'; then
        skip "a sanitized library needs more than pkg-config gives"
    fi
    # shellcheck disable=SC2016  # Markdown's backticks
    sed -n '/^```c$/,/^```$/ { /^```/!p }' "$TOP/docs/library.md" >example.c
    export PKG_CONFIG_PATH=$LIBDIR/pkgconfig PKG_CONFIG_SYSROOT_DIR=$ROOT
    # shellcheck disable=SC2046  # several flags
    cc -Wall -Werror example.c $(pkg-config --cflags --libs weightfs)
    checkpoint src/model.safetensors a b
    LD_LIBRARY_PATH=$LIBDIR run -0 ./a.out src
    contains "$output" "a is at 0x" "b is at 0x"
}

@test "the programs, pkg-config and the Debian package name one release" {
    local release
    release=$(PKG_CONFIG_PATH=$LIBDIR/pkgconfig pkg-config --modversion weightfs)
    same "$(weightfs --version)" "weightfs $release"
    contains "$(head -n 1 "$TOP/debian/changelog")" "($release)"
}

@test "the man pages cover every option, command and ioctl" {
    command -v scdoc || skip "without scdoc there are no man pages"
    export MANPATH=$PREFIX/share/man MANWIDTH=1000
    local words
    mapfile -t words < <(weightfs --help | grep -oP '^ +\K[a-z_]+(?==|  )')
    ((${#words[@]} >= 10))
    contains "$(man 1 weightfs)" "${words[@]}"
    mapfile -t words < <(weightfsctl --help | grep -oP '^  \K[a-z]+|--[a-z]+')
    ((${#words[@]} >= 10))
    contains "$(man 1 weightfsctl)" "${words[@]}"
    mapfile -t words < <(grep -oP 'WFS_IOC_\w+(?= _IO)' "$PREFIX/include/weightfs/ioctl.h")
    ((${#words[@]} >= 5))
    contains "$(man 5 weightfs)" "${words[@]}"
}

@test "bash completes commands, options and their values" {
    same "$(completions weightfsctl l)" "ls load"
    same "$(completions weightfsctl evict --)" "--device --all --json"
    same "$(completions weightfsctl run --v)" --verbose
    same "$(completions weightfsctl run python --)" ""
    same "$(completions weightfsctl load --device cp)" cpu
    same "$(completions weightfs src mnt -o pin,ho)" "pin,host_limit="
    same "$(completions weightfs src mnt -o pin,io = d)" direct
    same "$(completions weightfs sr)" ""
}

@test "the systemd unit's command mounts" {
    need_root
    checkpoint src/model.safetensors w
    local start
    start=$(sed -n 's/^ExecStart=//p' "$PREFIX/lib/systemd/system/weightfs@.service")
    need_mount
    SOURCE=src MOUNTPOINT=mnt OPTIONS=allow_other sh -c "$ROOT$start" 3>&-
    [[ -f mnt/tensors/model.safetensors/w ]]
}

# mounts_by COMMAND: in a mount namespace of its own, where the programs lie on the system's PATH.
mounts_by() {
    need_root
    need_mount
    checkpoint src/model.safetensors w
    unshare --mount sh -ec "mount -t tmpfs none /usr/local/sbin
        ln -s '$PREFIX/bin/weightfs' /usr/local/sbin
        $1
        trap 'umount mnt' EXIT
        cat mnt/tensors/model.safetensors/w >got" 3>&-
    cmp got <(tail -c 16 src/model.safetensors)
}

@test "mount -t fuse.weightfs works" {
    mounts_by "mount -t fuse.weightfs -o keep=5 src mnt"
}

@test "an fstab line works" {
    echo "$PWD/src $PWD/mnt fuse.weightfs defaults,allow_other,gpu_limit=60G,nofail,_netdev,noatime" \
        >fstab
    mounts_by "mount --fstab fstab --all"
}

@test "a /dev/fd/N mountpoint from a privileged parent works" {
    mounts_by "mount -t fuse.weightfs -o drop_privileges '$PWD/src' mnt"
}

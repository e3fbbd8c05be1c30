# What the scripts that build for Arm share. Source it after setup.bash.

# unpack_arm64 DIRECTORY SUITE "PACKAGE..." [OPTION...]: the files of Debian's packages and of all
# that they need, unless they are there already. Nothing in them runs, and the system's own dpkg
# learns nothing of them. The options are mmdebstrap's.
unpack_arm64() {
    cmp -s "$1/unpacked" <(echo "${*:2}") && return
    install_packages debian-archive-keyring mmdebstrap uidmap
    say "Unpacking packages of Debian's $2 for Arm into $1"
    rm -rf "$1" && mkdir -p "$1"
    mmdebstrap --quiet --variant=extract --architectures=arm64 --include="$3" "${@:4}" "$2" - |
        tar -x -C "$1" --exclude=./dev --no-same-owner
    # A linker would follow these out of the directory.
    find "$1" -type l -lname '/*' -name '*.so' -printf "$1%l\0%p\0" | xargs -0rn2 ln -sfr
    echo "${*:2}" >"$1/unpacked"
}

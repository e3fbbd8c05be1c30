# What the scripts share: installing what is missing, and building. Source it from the top.

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/weightfs
BUILD_PACKAGES=(gcc libc6-dev meson ninja-build pkgconf fuse3 libfuse3-dev libjansson-dev
    libcurl4-openssl-dev libexpat1-dev libminizip-dev libnuma-dev libpcre2-dev libxxhash-dev nettle-dev
    zlib1g-dev python3-dev)
# shellcheck disable=SC2034  # for the scripts
TEST_PACKAGES=("${BUILD_PACKAGES[@]}" abigail-tools attr acl bats binutils ca-certificates git jq
    libcmocka-dev man-db musl-tools openssl procps python3-venv rsync scdoc strace)
[[ $HOSTTYPE != x86_64 ]] || TEST_PACKAGES+=(libc6-i386)

say() {
    printf '\n==> %s\n' "$*"
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || die "sudo is missing; run this as root: $*"
        sudo "$@"
    fi
}

# install_packages PACKAGE...: installs those that are missing, and says which.
install_packages() {
    if ! command -v apt-get >/dev/null; then
        say "There is no apt here. Going on in the hope that you have the equivalents of: $*"
        return
    fi
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    local apt=(as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    # One unreachable repository fails the update, though the packages may be in another.
    "${apt[@]}" update || true
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
}

# Sets WEIGHTFS_PYTHON, unless it is set, to a virtual environment with tests/requirements.txt. That
# takes 6 GB, most of it PyTorch's, so clones share it.
prepare_python() {
    [[ -z ${WEIGHTFS_PYTHON:-} ]] || return 0
    local venv=$CACHE/venv
    export WEIGHTFS_PYTHON=$venv/bin/python
    mkdir -p "$CACHE"
    {
        flock 9
        "$WEIGHTFS_PYTHON" -m pip --version &>/dev/null || python3 -m venv --clear "$venv"
        cmp -s tests/requirements.txt "$venv/requirements.txt" && return
        say "Installing tests/requirements.txt into $venv (about 6 GB)"
        # uv is several times as fast, but only pip knows of a mirror set in pip.conf.
        { "$venv/bin/pip" install --quiet uv &&
            "$venv/bin/uv" pip install --quiet --no-cache --python "$WEIGHTFS_PYTHON" \
                --requirement tests/requirements.txt; } ||
            "$venv/bin/pip" install --quiet --no-cache-dir --requirement tests/requirements.txt
        cp tests/requirements.txt "$venv/requirements.txt"
    } 9>"$CACHE/venv.lock"
}

# build DIRECTORY [MESON OPTION...]: says little unless it fails.
build() {
    local output
    say "Building in $1"
    if [[ ! -f $1/build.ninja ]]; then
        output=$(meson setup "$@" 2>&1) || die "$output"
    elif (($# > 1)); then
        output=$(meson setup --reconfigure "$@" 2>&1) || die "$output"
    fi
    output=$(ninja -C "$1" 2>&1) || die "$(grep -v '^\[[0-9]*/' <<<"$output")"
}

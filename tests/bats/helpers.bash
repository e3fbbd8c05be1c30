# What every Bats file loads. A test runs in its own directory, which has an empty src/ and mnt/,
# with the built programs on PATH. Whatever it mounts is unmounted when it ends.

bats_require_minimum_version 1.5.0

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
BUILD=$(realpath -m "${WEIGHTFS_BUILD:-$TOP/build}")
CORPUS=${WEIGHTFS_CORPUS:-$TOP/../shared/corpus}
export TOP BUILD CORPUS
export PATH=$BUILD/src/fs:$BUILD/src/ctl:$PATH
export PYTHONPATH=$TOP/tests/support${PYTHONPATH:+:$PYTHONPATH}
export LC_ALL=C.UTF-8
# No test reaches the user's real service. One that a test starts ends with its socket.
export XDG_RUNTIME_DIR=${BATS_FILE_TMPDIR:-$BATS_RUN_TMPDIR}
unset WEIGHTFS_SOCKET

setup() {
    cd "$BATS_TEST_TMPDIR" && mkdir src mnt
}

teardown() {
    local target
    cd / || return
    while read -r target; do
        unmount "$target"
    done < <(findmnt --list --noheadings --output TARGET | grep -F "$BATS_TEST_TMPDIR/" | tac)
    wait_for_daemons
}

# A daemon's stderr holds a lock until it has ended, and written any sanitizer's report.
wait_for_daemons() {
    flock --timeout 20 "$BATS_TEST_TMPDIR/daemon.log" true
}

python() {
    command "${WEIGHTFS_PYTHON:-python3}" "$@"
}

# Fails the test if the variable named $1 is 1, and otherwise skips it, for the reason $2.
skip_or_fail() {
    if [[ ${!1:-} == 1 ]]; then
        echo "$2, and $1 is set" >&2
        return 1
    fi
    skip "$2"
}

need_mount() {
    ([[ -c /dev/fuse ]] && : <>/dev/fuse) 2>/dev/null ||
        skip_or_fail WEIGHTFS_MUST_MOUNT "cannot open /dev/fuse"
    ((EUID != 0)) || unshare --mount true 2>/dev/null ||
        skip_or_fail WEIGHTFS_MUST_MOUNT "root lacks the right to mount here"
}

need_root() {
    ((EUID == 0)) || skip "needs root"
}

need_corpus() {
    [[ -f $CORPUS/expected.json ]] || skip "no corpus; set WEIGHTFS_CORPUS"
}

# need_python MODULE...
need_python() {
    python -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' \
        "$@" || skip_or_fail WEIGHTFS_MUST_IMPORT "Python lacks one of: $*"
}

# need_model REPOSITORY: sets SNAPSHOT to the model's directory in the Hugging Face cache.
need_model() {
    need_python huggingface_hub
    # shellcheck disable=SC2034  # for the caller
    SNAPSHOT=$(python -m hub_models "$1") ||
        skip_or_fail WEIGHTFS_MUST_DOWNLOAD "cannot download $1"
}

# mount_weights [SOURCE [MOUNTPOINT [ARGUMENT...]]]: by default src on mnt. The daemon's messages go
# to daemon.log, and are shown if it fails.
mount_weights() {
    need_mount
    local log=$BATS_TEST_TMPDIR/daemon.log status=0
    (
        flock --shared 2
        exec weightfs "${1:-src}" "${2:-mnt}" "${@:3}"
    ) >>"$log" 2>&1 3>&- || status=$?
    ((status == 0)) || cat "$log" >&2
    return "$status"
}

unmount() {
    fusermount3 -u "${1:-mnt}" 2>/dev/null || fusermount3 -u -z "${1:-mnt}"
}

# checkpoint PATH [NAME[:DTYPE[:SHAPE]]...]: writes a safetensors file. See stwriter.py.
checkpoint() {
    python -m stwriter "$@"
}

# write PYTHON: runs the code with stwriter's names, to make files that `checkpoint` cannot.
write() {
    python -c "from stwriter import *
$1"
}

# meta CHECKPOINT FILTER: asks jq about the checkpoint's JSON in mnt.
meta() {
    jq --raw-output --compact-output "$2" "mnt/meta/$1.json"
}

# attribute NAME PATH
attribute() {
    getfattr --absolute-names --only-values --name "user.weightfs.$1" "$2"
}

# names DIRECTORY: what it holds, sorted, on one line.
names() {
    find "$1" -mindepth 1 -maxdepth 1 -printf '%f\n' | sort | paste -sd ' '
}

# refused CHECKPOINT PHRASE...: mounts src, where this checkpoint must be listed but unreadable, for a
# cause that has these phrases and is logged once, while a sound one beside it works.
refused() {
    local cause
    checkpoint src/sound.safetensors w
    mount_weights src mnt
    contains " $(names mnt/tensors) " " $1 "
    run ! ls "mnt/tensors/$1/"
    # shellcheck disable=SC2154  # set by run
    contains "$output" "Input/output error"
    cause=$(meta "$1" .error)
    contains "$cause" "$PWD/src/" "${@:2}"
    same "$(attribute error "mnt/tensors/$1")" "$cause"
    same "$(meta "$1" .tensors)" "[]"
    same "$(grep -cF "$cause" daemon.log)" 1
    cmp mnt/tensors/sound.safetensors/w <(tail -c 16 src/sound.safetensors)
}

# contains TEXT PHRASE...
contains() {
    local phrase
    for phrase in "${@:2}"; do
        [[ $1 == *"$phrase"* ]] || {
            printf 'expected "%s" in: %s\n' "$phrase" "$1" >&2
            return 1
        }
    done
}

# same ACTUAL EXPECTED
same() {
    [[ $1 == "$2" ]] || {
        printf 'expected: %s\n     got: %s\n' "$2" "$1" >&2
        return 1
    }
}

# eventually COMMAND...: succeeds as soon as the command does, and fails after about ten seconds.
eventually() {
    local deadline=$((SECONDS + 10))
    while ((SECONDS < deadline)); do
        "$@" &>/dev/null && return
        sleep 0.05
    done
    "$@"
}

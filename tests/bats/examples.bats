#!/usr/bin/env bats
# Runs the programs in examples/.

load helpers

@test "example: share.c attaches the copy that its first run has loaded" {
    local sanitizers
    sanitizers=$(meson introspect --buildoptions "$BUILD" |
        jq -r '.[] | select(.name == "b_sanitize").value | [.] | flatten | join(",")')
    [[ $sanitizers != none ]] || sanitizers=
    cc -Wall -Wextra -Werror ${sanitizers:+"-fsanitize=$sanitizers"} "$TOP/examples/share.c" \
        -I "$TOP/src/include" -L "$BUILD/src/lib" -Wl,-rpath,"$BUILD/src/lib" -lweightfs
    checkpoint src/model.safetensors a:F32:3,4 b
    # The service ends when its socket is removed.
    export WEIGHTFS_SOCKET=$PWD/service.sock
    ./a.out src >first 3>&-
    run -0 ./a.out src
    contains "$output" "a: F32, 48 bytes at 0x" "b: U8, 16 bytes at 0x"
    same "$(weightfsctl status --json | jq .counters.loads)" 1
    run -1 ./a.out absent
    contains "$output" "absent: No such file"
}

@test "example: outliers.py ranks the tensors by their largest value" {
    need_python numpy
    write 'write("src/model.safetensors", {
        "small": Tensor("F32", (2,), struct.pack("<2f", 1, 2)),
        "large": Tensor("BF16", (1,), struct.pack("<f", -8)[2:]),
        "ids": tensor("I64")})'
    export PYTHONPATH=$BUILD/src/python
    python -c 'import weightfs' || skip "this Python cannot import the build's package"
    same "$(python "$TOP/examples/outliers.py" src | xargs)" "8 large 2 small"
}

@test "example: duplicates.sh finds the tensors that two models share, and unmounts" {
    need_mount
    checkpoint src/base.safetensors shared own
    checkpoint src/tuned.safetensors shared other
    mkdir temporary
    (
        flock --shared 2
        TMPDIR=$PWD/temporary exec "$TOP/examples/duplicates.sh" src
    ) >printed 2>>daemon.log 3>&-
    same "$(<printed)" $'base.safetensors/shared\ntuned.safetensors/shared'
    same "$(names temporary)" ""
}

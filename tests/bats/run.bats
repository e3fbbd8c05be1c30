#!/usr/bin/env bats
# weightfsctl run, as far as it needs no GPU. tests/gpu/test_run.py has the copies.
# shellcheck disable=SC2317  # `both` calls each test's check

load helpers

# A weightfsctl that is started under `run` may be built with that sanitizer.
export ASAN_OPTIONS=${ASAN_OPTIONS:-}:verify_asan_link_order=0

# Each test holds with and without -v, which is a process more.
both() {
    "$@" weightfsctl run --
    "$@" weightfsctl run -v --
}

@test "the arguments, the streams and the exit status pass through" {
    check() {
        run -7 --separate-stderr "$@" sh -c 'cat; printf "%s|" "$@"; echo said >&2; exit 7' \
            - -v "a b" "" <<<"in"
        same "$output" $'in\n-v|a b||'
        # shellcheck disable=SC2154  # set by run
        contains "$stderr" said
    }
    both check
    same "$(weightfsctl run echo -v --help)" "-v --help"
}

@test "only -v says anything" {
    same "$(weightfsctl run true 2>&1)" ""
    contains "$(weightfsctl run --verbose true 2>&1)" "carried nothing: no copy to a GPU was seen"
}

@test "a program that cannot be run has a shell's status" {
    touch plain
    check() {
        run -127 "$@" ./absent
        contains "$output" "./absent: No such file"
        run -126 "$@" ./plain
    }
    both check
    run -2 weightfsctl run
    contains "$output" "run takes a program"
    run -2 weightfsctl run --json true
    contains "$output" "run does not take --json"
    run -2 weightfsctl ls -v src
    contains "$output" "ls does not take --verbose"
}

@test "a signal reaches the program, and one that ends it ends the run" {
    check() {
        python - "$@" <<'END'
import signal, subprocess, sys
def start(script):
    child = subprocess.Popen([*sys.argv[1:], "sh", "-c", script], stdout=subprocess.PIPE)
    child.stdout.readline()
    return child
child = start('trap "exit 9" USR1; echo; while :; do sleep 0.01; done')
child.send_signal(signal.SIGUSR1)
assert child.wait(20) == 9
for number in signal.SIGTERM, signal.SIGKILL:
    child = start("echo; exec sleep 60")
    child.send_signal(number)
    assert child.wait(20) == -number and child.communicate(timeout=20)[0] == b""
END
    }
    both check
}

@test "ignored and blocked signals stay as they were" {
    check() {
        local show=(grep -E '^Sig(Ign|Blk)' /proc/self/status)
        local set=(env --ignore-signal=CHLD --ignore-signal=HUP --block-signal=USR2)
        same "$("${set[@]}" "$@" "${show[@]}")" "$("${set[@]}" "${show[@]}")"
    }
    both check
}

@test "a program that uses no GPU gets one small library, and no CUDA" {
    libraries() {
        "$@" cat /proc/self/maps | grep -o '[^/]*\.so[.0-9]*$' | sort -u
    }
    same "$(comm -13 <(libraries env) <(libraries weightfsctl run))" libweightfs-run.so
}

@test "what is set already stays, and a run inside a run adds nothing" {
    local ours
    ours=$(realpath "$BUILD/src/preload")
    same "$(PYTHONPATH=mine weightfsctl run weightfsctl run printenv PYTHONPATH)" "$ours:mine"
    same "$(weightfsctl run weightfsctl run printenv LD_PRELOAD)" "$ours/libweightfs-run.so"
}

@test "it works from a directory whose name has a space" {
    mkdir "my tools"
    cp -rL "$BUILD/src/ctl/weightfsctl" "$BUILD/src/ctl/run" "my tools"
    contains "$("my tools/weightfsctl" run cat /proc/self/maps)" "my tools/run/libweightfs-run.so"
}

@test "Python keeps its own sitecustomize and its path" {
    echo 'print("mine")' >src/sitecustomize.py
    local script='import sys; print(sys.path, getattr(sys.modules.get("sitecustomize"), "__file__", 0))'
    local directory
    for directory in src mnt; do
        export PYTHONPATH=$PWD/$directory
        same "$(weightfsctl run "${WEIGHTFS_PYTHON:-python3}" -c "$script" 2>&1)" "$(python -c "$script")"
    done
}

@test "safetensors is as it was for the CPU, and gives a GPU views of its mapping" {
    need_python safetensors torch
    checkpoint src/m.safetensors w:F32:4
    weightfsctl run "${WEIGHTFS_PYTHON:-python3}" - <<'END'
import pytest, safetensors, safetensors.torch, torch
with safetensors.safe_open("src/m.safetensors", framework="pt") as file:
    assert isinstance(file, safetensors.safe_open) and type(file).__name__ == "safe_open"
    expected = file.get_tensor("w")
torch.Tensor.to = lambda tensor, device: (tensor.view(torch.int32).tolist(), device)
moved = expected.view(torch.int32).tolist()
assert safetensors.torch.load_file("src/m.safetensors", "cuda") == {"w": (moved, "cuda:0")}
with safetensors.safe_open(filename="src/m.safetensors", framework="pt", device=1) as file:
    assert (file.keys(), file.get_tensor("w")) == (["w"], (moved, "cuda:1"))
    with pytest.raises(safetensors.SafetensorError, match="absent"):
        file.get_tensor("absent")
END
}

@test "safetensors reads no tensor of a mount until the program does" {
    need_mount
    need_python safetensors torch
    checkpoint m.safetensors a:F32:2048,1024 b:BF16:4096,1024 c:I64:1024,1024 none:F32:0,4
    weightfsctl pack m.safetensors src/packed
    mount_weights
    weightfsctl run "${WEIGHTFS_PYTHON:-python3}" - <<'END'
import json, subprocess, pytest, safetensors, torch
def served():
    status = subprocess.check_output(["weightfsctl", "status", "--json", "mnt"])
    return json.loads(status)["counters"]["read_bytes"]
def views(file):
    slices = [file.get_slice(name) for name in file.keys()]
    assert slices[0].get_shape() == [2048, 1024]
    return [*map(file.get_tensor, file.keys()), *(s[...] for s in slices), slices[1][5:, :7]]
with safetensors.safe_open("mnt/aligned/packed/m.safetensors", "pt") as file:
    assert isinstance(file, safetensors.safe_open)
    for_the_header = served()
    found = views(file)
    assert served() == for_the_header
    with pytest.raises(safetensors.SafetensorError, match="absent"):
        file.get_slice("absent")
    with torch.device("meta"):
        assert file.get_slice("a")[...].is_meta
for ours, usual in zip(found, views(safetensors.safe_open("m.safetensors", "pt")), strict=True):
    assert (ours.dtype, ours.shape, ours.stride()) == (usual.dtype, usual.shape, usual.stride())
    assert ours.view(torch.uint8).equal(usual.view(torch.uint8))
assert served() > for_the_header
END
}

#!/usr/bin/env bats
# weightfsctl run, as far as it needs no GPU. tests/run/test_run.py has the copies.
# shellcheck disable=SC2317  # `both` calls each test's check

load helpers

# Each test holds with and without -v, which is a process more.
both() {
    "$@" weightfsctl run --
    "$@" weightfsctl run -v --
}

# unchanged COMMAND...: under `run`, as a child and as a grandchild, it says and gives the same.
unchanged() {
    local expected
    expected=$("$@" 2>&1 || echo "status $?")
    same "$(weightfsctl run -- "$@" 2>&1 || echo "status $?")" "$expected"
    same "$(weightfsctl run -- sh -c '"$@"; exit' - "$@" 2>&1 || echo "status $?")" "$expected"
}

# compile COMPILER [FLAG...]: makes ./program, which looks a function up and ends with 7.
compile() {
    "$@" -o program -x c - -ldl <<'END' || skip "$* cannot build a program here"
#include <dlfcn.h>
#include <stdio.h>
int main(void)
{
    printf("%d\n", !dlsym(0, "puts"));
    return 7;
}
END
    run -7 ./program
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
    contains "$(weightfsctl run --verbose true 2>&1)" "accelerated nothing: no copy to a GPU was seen"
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

@test "the program has the pid that its caller knows, and no child" {
    check() {
        python - "$@" <<'END'
import subprocess, sys
script = "echo $$; read -r children </proc/$$/task/$$/children; echo $children"
child = subprocess.Popen([*sys.argv[1:], "sh", "-c", script], stdout=subprocess.PIPE, text=True)
assert child.communicate()[0].split() == [str(child.pid)]
END
    }
    both check
}

@test "a signal to the group arrives once, and a stop stops the program" {
    check() {
        python - "$@" <<'END'
import os, signal, subprocess, sys
# Real-time signals queue, so none hides another.
script = """if True:
    import os, signal
    counted, last = signal.SIGRTMIN, signal.SIGRTMIN + 1
    signal.pthread_sigmask(signal.SIG_BLOCK, {counted, last})
    print(os.getpid(), flush=True)
    signal.sigwait({last})
    print(len(list(iter(lambda: signal.sigtimedwait({counted}, 0), None))))
"""
command = [*sys.argv[1:], sys.executable, "-Sc", script]
child = subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=os.setpgrp)
program = int(child.stdout.readline())
try:
    for stop in signal.SIGTSTP, signal.SIGSTOP:
        os.kill(child.pid, stop)
        assert os.WSTOPSIG(os.waitpid(child.pid, os.WUNTRACED)[1]) == stop
        assert open(f"/proc/{program}/stat").read().rsplit(")")[1].split()[0] == "T"
        os.kill(child.pid, signal.SIGCONT)
    os.killpg(child.pid, signal.SIGRTMIN)
    os.kill(child.pid, signal.SIGRTMIN + 1)
    assert child.communicate(timeout=20)[0] == b"1\n"
finally:
    child.kill()
END
    }
    both check
}

@test "the report follows the program's output, and is there when the program has exited" {
    python - <<'END'
import os, signal, subprocess, time
# The sidecar is stopped, so only a program that waits for it is still there after a while.
for last, said in ("exit", ""), ("exec getconf CHAR_BIT", "8\n"):
    script = f'echo "$WEIGHTFS_RUN_STATS"; read -r _; {last}'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    child = subprocess.Popen(["weightfsctl", "run", "-v", "sh", "-c", script], text=True, **pipes)
    sidecar = int(child.stdout.readline().split("/")[2])
    os.kill(sidecar, signal.SIGSTOP)
    while open(f"/proc/{sidecar}/stat").read().rsplit(")")[1].split()[0] != "T":
        time.sleep(0.001)
    child.stdin.close()
    time.sleep(0.15)
    has_waited = child.poll() is None
    os.kill(sidecar, signal.SIGCONT)
    assert has_waited and child.stdout.read().startswith(f"{said}weightfs: accelerated nothing")
END
}

@test "a program that is killed is reported too" {
    run -137 weightfsctl run -v sh -c 'kill -KILL $$'
    contains "$output" "accelerated nothing"
}

@test "an option that the engine would not honour is wrong usage, and nothing is run" {
    local option
    for option in threads=0 colour keep=5 gpu_limit=1G; do
        run -2 weightfsctl run -o "io=direct,$option" touch ran
        contains "$output" "$option: "
    done
    [[ ! -e ran ]]
}

@test "a program of musl's runs as it did" {
    compile musl-gcc
    unchanged ./program
}

@test "a static program runs as it did, and is reported" {
    compile musl-gcc -static
    unchanged ./program
    contains "$(weightfsctl run -v ./program 2>&1)" "accelerated nothing"
}

@test "a 32-bit program runs as it did" {
    [[ -x /lib32/libc.so.6 ]] || skip "there is no 32-bit glibc"
    unchanged /lib32/libc.so.6
}

@test "a program with AddressSanitizer runs as it did, whoever sets its options" {
    compile gcc -fsanitize=address
    unchanged ./program
    unchanged env ASAN_OPTIONS=detect_leaks=0 ./program
    echo 'const char *__asan_default_options(void) { return "detect_leaks=0"; }' >own.c
    compile gcc -fsanitize=address own.c
    unchanged ./program
}

@test "the library asks for nothing that an old glibc lacks" {
    local old=(__errno_location __tls_get_addr __stack_chk_fail __stack_chk_guard __snprintf_chk
        __getauxval clock_gettime close dladdr dlerror dlopen dlvsym fflush ftrylockfile funlockfile getenv getpid
        memcpy mmap64 open64 pread64 pthread_mutex_lock pthread_mutex_unlock snprintf stdout strchr
        strcmp strlen strncmp strrchr syscall)
    nm --dynamic "$BUILD/src/preload/libweightfs-run.so" | awk '$1 == "U" { print $2 }' >needed
    grep -qx dlvsym needed
    same "$(grep -vxFf <(printf '%s\n' "${old[@]}") needed)" ""
}

@test "a program that looks for a driver finds none where there is none" {
    unchanged "${WEIGHTFS_PYTHON:-python3}" -Sc 'import ctypes
print(hasattr(ctypes.CDLL(None), "cuGetProcAddress"), hasattr(ctypes.CDLL(None, handle=0), "cuMemcpy"))'
}

@test "a plug-in that has a stub for the driver still calls that" {
    echo 'int cuMemcpy(void) { return 7; }' | gcc -shared -fPIC -o libstub.so -x c -
    echo 'int cuMemcpy(void *, void *, long); int copy(void) { return cuMemcpy(0, 0, 0); }' |
        gcc -shared -fPIC -o plugin.so -x c - -x none "$PWD/libstub.so"
    unchanged "${WEIGHTFS_PYTHON:-python3}" -Sc 'import ctypes; print(ctypes.CDLL("./plugin.so").copy())'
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
    same "$(comm -13 <(libraries env) <(libraries weightfsctl run))" \
        $'libdl.so.2\nlibweightfs-run.so'
}

@test "what is set already stays, and a run inside a run adds nothing" {
    local ours
    ours=$(realpath "$BUILD/src/preload")
    same "$(PYTHONPATH=mine weightfsctl run weightfsctl run printenv PYTHONPATH)" "$ours:mine"
    same "$(weightfsctl run weightfsctl run printenv LD_PRELOAD)" "$ours/\$PLATFORM/libweightfs-run.so"
}

@test "it works from a directory whose name has a space" {
    mkdir "my tools"
    cp -rL "$BUILD"/src/{ctl/weightfsctl,lib/libweightfs.so.0,lib/run} "my tools"
    export LD_LIBRARY_PATH="$PWD/my tools${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    contains "$("my tools/weightfsctl" run cat /proc/self/maps)" "/libweightfs-run.so"
    compile musl-gcc
    PATH="$PWD/my tools:$PATH" unchanged ./program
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

@test "every Python that is here imports safetensors and its own sitecustomize as it did" {
    mkdir src/safetensors
    printf 'class safe_open(object):\n    pass\n' >src/safetensors/__init__.py
    echo 'print("mine")' >src/sitecustomize.py
    local interpreter found=0
    for interpreter in {/usr/bin,"${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin}/python{2.7,3.[3-9]}; do
        [[ -x $interpreter ]] || continue
        PYTHONPATH=$PWD/src unchanged "$interpreter" -Bc 'import safetensors; print("imported")'
        found=1
    done
    ((found)) || skip "there is no Python older than 3.10"
}

@test "-v says when safetensors cannot be amended" {
    echo 'safe_open = dict' >src/safetensors.py
    export PYTHONPATH=$PWD/src
    unchanged "${WEIGHTFS_PYTHON:-python3}" -c 'import safetensors'
    contains "$(weightfsctl run -v "${WEIGHTFS_PYTHON:-python3}" -c 'import safetensors' 2>&1)" \
        "safetensors is left as it is"
}

@test "safetensors keeps its classes and their signatures, and a mock of one its methods" {
    need_python safetensors
    unchanged "${WEIGHTFS_PYTHON:-python3}" -c 'import inspect, safetensors
from unittest import mock
real = safetensors.safe_open
print(real is safetensors._safetensors_rust.safe_open, type(real), dir(mock.Mock(spec=real)))
print(inspect.signature(real), inspect.signature(real.get_tensor), real.get_tensor.__doc__)
mock.create_autospec(real)("a", "pt").get_tensor("w")'
}

@test "safetensors is as it was for the CPU, and gives a GPU views of its mapping" {
    need_python safetensors torch
    checkpoint src/m.safetensors w:F32:4 scalar:F32: none:F32:0,4
    weightfsctl run "${WEIGHTFS_PYTHON:-python3}" - <<'END'
import pytest, safetensors, safetensors.torch, torch
expected = safetensors.torch.load_file("src/m.safetensors")
torch.Tensor.to = lambda tensor, device: (tensor.shape, tensor.view(torch.int32).tolist(), device)
moved = {name: tensor.to("cuda:0") for name, tensor in expected.items()}
assert safetensors.torch.load_file("src/m.safetensors", "cuda") == moved
with safetensors.safe_open(filename="src/m.safetensors", framework="pt", device="cuda:1") as file:
    assert type(file) is safetensors.safe_open
    with torch.device("meta"):
        assert file.get_tensor(name="w") == expected["w"].to("cuda:1")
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
    assert type(file) is safetensors.safe_open
    assert type(file.get_slice("a")).__name__ == "PySafeSlice"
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

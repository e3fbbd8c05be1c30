#!/usr/bin/env bats
# Starting and ending the daemon, and the one message that each mistake gets.

load helpers

M=model.safetensors

# says STATUS PHRASE... -- COMMAND...: it fails with one message, and leaves mnt unmounted.
says() {
    local expected=$1 phrases=()
    shift
    while [[ $1 != -- ]]; do
        phrases+=("$1")
        shift
    done
    run "-$expected" "${@:2}"
    contains "${lines[0]}" "weightfs: " "${phrases[@]}"
    same "$(sed -e 1d -e '/--help/d' <<<"$output")" ""
    run ! findmnt mnt
}

daemon_pid() {
    weightfsctl status --json mnt | jq .pid
}

is_unmounted() {
    ! findmnt "$PWD/mnt"
}

@test "--help and --version answer" {
    local program
    for program in weightfs weightfsctl; do
        run -0 --separate-stderr "$program" --help
        contains "${output,}" "usage: $program"
        run -0 "$program" --version
        [[ ${lines[0]} =~ ^$program\ [0-9]+\.[0-9]+\.[0-9]+ ]]
    done
}

@test "wrong usage exits with 2 and names the mistake" {
    says 2 SOURCE MOUNTPOINT -- weightfs src
    says 2 --colour -- weightfs src mnt --colour
    says 2 colour -- weightfs src mnt -o colour=red
    says 2 "gpu_limit=lots" "such as 64M" -- weightfs src mnt -o gpu_limit=lots
    says 2 "auto|buffered|direct" -- weightfs src mnt -o io=fast
    says 2 "refresh=-1" seconds -- weightfs src mnt -o refresh=-1
}

@test "a missing SOURCE or MOUNTPOINT is named" {
    says 1 absent -- weightfs absent mnt
    says 1 nowhere -- weightfs src nowhere
    touch file
    says 1 file directory -- weightfs src file
}

@test "a busy mountpoint says how to free it" {
    mkdir busy
    mount_weights src busy
    says 1 busy "fusermount3 -u" -- weightfs src busy
}

@test "a missing /dev/fuse says what to do" {
    need_root
    need_mount
    says 1 /dev/fuse --device -- \
        unshare --mount sh -c 'mount -t tmpfs none /dev && exec weightfs src mnt'
}

@test "a SOURCE with only unreadable checkpoints fails, with their causes" {
    touch src/$M
    run -1 weightfs src mnt
    contains "$output" "$M: an empty file"
    run ! findmnt mnt
}

@test "deeper checkpoints are read on first use" {
    mkdir src/sub
    touch src/sub/$M
    mount_weights
    ls mnt/tensors/sub
    same "$(<daemon.log)" ""
    run ! ls mnt/tensors/sub/$M/
    contains "$(meta sub/$M .error)" "an empty file"
}

@test "the command leaves no pipe open, so its output can be captured" {
    need_mount
    run -0 timeout 20 sh -c 'weightfs src mnt 2>&1 | cat' 3>&-
    [[ -d mnt/tensors ]]
}

@test "SIGTERM unmounts and removes the socket" {
    mount_weights src mnt -o socket="$PWD/socket"
    [[ -S socket ]]
    kill "$(daemon_pid)"
    eventually is_unmounted
    eventually test ! -e socket
}

@test "after SIGKILL, the next mount succeeds or says what to run" {
    checkpoint src/$M w
    mount_weights
    kill -KILL "$(daemon_pid)"
    wait_for_daemons
    if ! mount_weights; then
        contains "$(<daemon.log)" "fusermount3 -u"
        unmount
        mount_weights
    fi
    cmp mnt/tensors/$M/w <(tail -c 16 src/$M)
}

@test "5,000 checkpoint files mount and read under ulimit -n 256" {
    write 'for n in range(2500): write(f"src/{n}.safetensors", {"w": tensor()})
write_shards("src", [{f"w{n}": tensor()} for n in range(2500)])'
    (ulimit -n 256 && mount_weights)
    same "$(find mnt/tensors -type f -exec sha256sum {} + | cut -d ' ' -f 1 | uniq -c | xargs)" \
        "5000 $(tail -c 16 src/0.safetensors | sha256sum | cut -d ' ' -f 1)"
    weightfsctl load --device cpu mnt/tensors/$M
}

#!/usr/bin/env bats
# Other formats, and the views that convert them, from the shell.

load helpers

numpy() {
    python -c "import numpy as np
$1"
}

@test "a tensor of a compressed Fortran npz has the bytes of its plain npy" {
    need_python numpy
    numpy 'a = np.arange(60.0).reshape(3, 4, 5)
np.save("src/plain.npy", a)
np.savez_compressed("src/packed.npz", a=np.asfortranarray(a))'
    mount_weights
    cmp mnt/tensors/plain.npy/tensor mnt/tensors/packed.npz/a
    same "$(attribute format mnt/tensors/packed.npz)" numpy
    same "$(meta packed.npz '.tensors[0].source_offset')" null
    same "$(meta plain.npy '.tensors[0].source_offset')" 128
}

@test "np.load reads a bf16 tensor as float32" {
    need_python numpy
    write 'write("src/m.safetensors", {"w": Tensor("BF16", (2,), bytes.fromhex("803f20c0"))})'
    mount_weights
    same "$(numpy 'w = np.load("mnt/npy/m.safetensors/w.npy"); print(w.dtype, w.tolist())')" \
        "float32 [1.0, -2.5]"
}

@test "a copy of aligned/ is equal in value to a misaligned source, and needs no realigning" {
    checkpoint src/m.safetensors a:U8:2 b:F32:5 c:BF16:2,2048
    mount_weights
    cp mnt/aligned/m.safetensors src/copy.safetensors
    run -1 cmp src/m.safetensors src/copy.safetensors
    run -0 weightfsctl diff src/m.safetensors src/copy.safetensors
    same "$output" "3 equal in value, 0 different"
    eventually cmp src/copy.safetensors mnt/aligned/copy.safetensors
}

@test "a single pickle given as SOURCE is converted" {
    python -c 'from rawfiles import *; write_torch_zip("src/net.pt", py_dict(w=py_tensor()))'
    checkpoint src/other.safetensors w
    mount_weights src/net.pt
    same "$(names mnt/aligned)" "net.pt net.safetensors"
    weightfsctl diff src/net.pt mnt/aligned/net.safetensors
}

@test "diff takes two paths, and names the one that it cannot read" {
    checkpoint src/m.safetensors w
    run -2 weightfsctl diff src/m.safetensors
    run -1 weightfsctl diff src/m.safetensors src/absent.gguf
    contains "$output" absent.gguf
}

"""What the GPU tests and the benchmark stand on: CUDA, the ioctls, the library and mounts."""

executable('gpu-baseline', 'gpu_baseline.c', dependencies: core)
executable('bench-decode', 'decode.c', dependencies: client)
executable('bench-reader', 'reader.c', dependencies: core)

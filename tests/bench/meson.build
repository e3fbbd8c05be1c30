executable('gpu-baseline', 'gpu_baseline.c', dependencies: core)

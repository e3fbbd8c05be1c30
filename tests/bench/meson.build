executable('gpu-baseline', 'gpu_baseline.c', dependencies: internals)
executable('bench-decode', 'decode.c', dependencies: internals)
executable('bench-reader', 'reader.c', dependencies: internals)
if with_cuda and get_option('b_sanitize') == 'none'
  # nvcc links the runtime in statically, which is the hardest case for `weightfsctl run`.
  custom_target(
    input: 'mapping.cu',
    output: 'bench-mapping',
    build_by_default: true,
    command: [nvcc, '-O2', '-o', '@OUTPUT@', '@INPUT@'],
  )
endif

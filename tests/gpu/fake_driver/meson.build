# Never installed: a test chooses it with LD_LIBRARY_PATH.
fake_driver = shared_library(
  'cuda',
  'device.c',
  'faults.c',
  'host.c',
  'memory.c',
  'region.c',
  'runtime.c',
  'storage.c',
  'unpack.c',
  'virtual.c',
  'work.c',
  dependencies: [internals, cuda_headers],
  gnu_symbol_visibility: 'hidden',
  link_args: '-Wl,-Bsymbolic,--exclude-libs,ALL',
  soversion: '1',
)

# Its functions have the parameters of CUDA 13, which the tests' torch is built with.
if cc.has_header('cuda_runtime_api.h', dependencies: cuda_headers) and cc.compute_int(
  'CUDA_VERSION / 1000',
  prefix: '#include <cuda.h>',
  dependencies: cuda_headers,
) == 13
  shared_module(
    'cudart',
    'cudart.c',
    dependencies: cuda_headers,
    gnu_symbol_visibility: 'hidden',
    link_with: fake_driver,
  )
endif

# Never installed: a test chooses it with LD_LIBRARY_PATH.
shared_library(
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

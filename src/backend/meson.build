subdir('cuda')

backend_library = static_library(
  'backend',
  'cuda/upload/balancer.c',
  'device.c',
  'devices.c',
  'host.c',
  'worker/client.c',
  'worker/main.c',
  'worker/wire.c',
  cuda_sources,
  dependencies: [core, cuda_headers, cc.find_library('dl', required: false)],
  kwargs: internal,
)
backend = declare_dependency(link_with: backend_library, dependencies: [core, cc.find_library('dl', required: false)])

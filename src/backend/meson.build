subdir('cuda')

library_sources += files(
  'cuda/upload/balancer.c',
  'device.c',
  'devices.c',
  'host.c',
  'report.c',
  'worker/client.c',
  'worker/main.c',
)
library_sources += cuda_sources

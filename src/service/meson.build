service_library = static_library(
  'service',
  'address.c',
  'admission.c',
  'evict.c',
  'identity.c',
  'labels.c',
  'listener.c',
  'resident.c',
  'server.c',
  'service.c',
  'standalone.c',
  'status.c',
  'table.c',
  'usage.c',
  dependencies: backend,
  kwargs: internal,
)
service = declare_dependency(link_with: service_library, dependencies: backend)

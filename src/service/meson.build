service_library = static_library(
  'service',
  'admission.c',
  'server.c',
  'status.c',
  'table.c',
  'usage.c',
  dependencies: backend,
  kwargs: internal,
)
service = declare_dependency(link_with: service_library, dependencies: backend)

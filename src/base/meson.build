base_library = static_library(
  'base',
  'error.c',
  'glob.c',
  'hash.c',
  'json.c',
  'path.c',
  'pool.c',
  'set.c',
  'text.c',
  dependencies: [includes, threads],
  kwargs: internal,
)
base = declare_dependency(link_with: base_library, dependencies: [includes, threads])

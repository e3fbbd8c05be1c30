library_sources += files(
  'error.c',
  'glob.c',
  'hash.c',
  'json.c',
  'log.c',
  'path.c',
  'pool.c',
  'set.c',
  'text.c',
  'waits.c',
)

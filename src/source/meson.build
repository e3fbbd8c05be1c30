library_sources += files(
  'interrupt.c',
  'local_directory.c',
  'local_file.c',
  'source.c',
  'stamp.c',
  'store.c',
)

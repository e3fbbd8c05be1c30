library_sources += files(
  'fill.c',
  'layout.c',
  'read_ranges.c',
  'settings.c',
  'transfer.c',
  'wire.c',
)

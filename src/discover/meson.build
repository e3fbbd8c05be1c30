library_sources += files(
  'catalog.c',
  'distributed.c',
  'grouping.c',
  'heads.c',
  'hub.c',
  'listing.c',
  'members.c',
  'ollama.c',
  'probe.c',
  'search.c',
)

library_sources += files(
  'bases.c',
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

library_sources += files(
  'announce.c',
  'decoder.c',
  'decoder_type.c',
  'dtype.c',
  'encoding.c',
  'extent.c',
  'gather.c',
  'ops/assemble.c',
  'ops/cast.c',
  'ops/difference.c',
  'packed/difference.c',
  'packed/packed.c',
  'words.c',
)

# Apart, because its loops are vectorised only at -O3.
arithmetic = static_library(
  'arithmetic',
  'ops/average.c',
  'ops/merge.c',
  'ops/narrow.c',
  'ops/scale.c',
  'packed/changes.c',
  'packed/pack.c',
  'packed/unpack.c',
  'widen.c',
  c_args: direct_calls + ['-fno-trapping-math'],
  dependencies: library_dependencies,
  kwargs: internal,
  override_options: ['optimization=3'],
)

# Apart, because its loops are vectorised only at -O3, and because a fused multiply-add would round
# differently from the reference.
widen_library = static_library(
  'widen',
  '../decode/ops/narrow.c',
  '../decode/packed/pack.c',
  '../decode/ops/scale.c',
  '../decode/packed/unpack.c',
  '../decode/widen.c',
  c_args: ['-ffp-contract=off', '-fno-trapping-math'],
  dependencies: includes,
  kwargs: internal,
  override_options: ['optimization=3'],
)
core_library = static_library(
  'core',
  '../decode/ops/assemble.c',
  '../decode/decoder.c',
  '../decode/extent.c',
  '../decode/gather.c',
  '../decode/packed/packed.c',
  '../decode/encoding.c',
  '../decode/words.c',
  '../decode/dtype.c',
  '../lib/file.c',
  'fill.c',
  'layout.c',
  'read_ranges.c',
  'settings.c',
  '../source/source.c',
  'transfer.c',
  'wire.c',
  link_whole: widen_library,
  dependencies: [os, zlib],
  kwargs: internal,
)
core = declare_dependency(link_with: core_library, dependencies: [os, zlib])

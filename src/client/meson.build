client_library = static_library(
  'client',
  'attach.c',
  'checkpoint.c',
  'copy.c',
  'destination.c',
  'engine.c',
  'locate/location.c',
  'locate/search.c',
  'locate/walk.c',
  'mount.c',
  dependencies: [backend, format],
  kwargs: internal,
)
client = declare_dependency(link_with: client_library, dependencies: [backend, format])

if get_option('wheel')
  subdir_done()
endif

libweightfs = shared_library(
  'weightfs',
  dependencies: [backend, format],
  install: true,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'libweightfs.map',
  link_depends: 'libweightfs.map',
  link_whole: [client_library, core_library],
  version: meson.project_version(),
)

install_subdir('../include/weightfs', install_dir: get_option('includedir'))
import('pkgconfig').generate(
  name: 'weightfs',
  description: 'Loads model weights into host and GPU memory',
  libraries: '-L${libdir} -lweightfs',
)

client_library = static_library(
  'client',
  'attach.c',
  'checkpoint.c',
  'copy.c',
  'destination.c',
  'engine.c',
  'extents.c',
  'lease.c',
  'locate/location.c',
  'locate/search.c',
  'locate/walk.c',
  'manage.c',
  'mount.c',
  'open_files.c',
  'pointer.c',
  'publish.c',
  'service.c',
  'start.c',
  'volume.c',
  c_args: '-DWFS_BINDIR="@0@"'.format(get_option('prefix') / get_option('bindir')),
  dependencies: [service, format],
  kwargs: internal,
)
client = declare_dependency(link_with: client_library, dependencies: [service, format])

shared = {
  'dependencies': [service, format],
  'install': true,
  # Its threads may outlive the last engine, so dlclose must leave it loaded.
  'link_args': ['-Wl,-z,nodelete', '-Wl,--version-script=' + meson.current_source_dir() / 'libweightfs.map'],
  'link_depends': 'libweightfs.map',
  'link_whole': [client_library, core_library],
}
if get_option('wheel')
  # For the preloaded library alone, under its one name: a wheel has no links.
  shared_module('weightfs', install_dir: run_directory, name_suffix: 'so.0', kwargs: shared)
  subdir_done()
endif

libweightfs = shared_library('weightfs', version: meson.project_version(), kwargs: shared)

custom_target('link-for-library', kwargs: link_to_weightfs)

install_subdir('../include/weightfs', install_dir: get_option('includedir'))
import('pkgconfig').generate(
  name: 'weightfs',
  description: 'Loads model weights into host and GPU memory',
  libraries: '-L${libdir} -lweightfs',
)

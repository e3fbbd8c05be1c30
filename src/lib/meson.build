library_sources += files(
  'attach.c',
  'checkpoint.c',
  'copy.c',
  'destination.c',
  'engine.c',
  'extents.c',
  'fetch/choice.c',
  'fetch/fetch.c',
  'fetch/list.c',
  'fetch/prefetch.c',
  'fetch/warming.c',
  'file.c',
  'lease.c',
  'locate/location.c',
  'locate/walk.c',
  'manage.c',
  'mount.c',
  'open_files.c',
  'pointer.c',
  'publish.c',
  'slab.c',
  'waiting.c',
)

# The whole library as an archive, which unit tests and fuzzers link.
archive = static_library(
  'internals',
  library_sources,
  c_args: direct_calls + '-DWFS_BINDIR="@0@"'.format(prefix / program_directory),
  dependencies: [library_dependencies, cuda_headers],
  kwargs: internal,
)
internals = declare_dependency(link_with: [archive, arithmetic], dependencies: library_dependencies)

version_script = custom_target(
  input: ['libweightfs.map', archive.extract_all_objects(recursive: false), arithmetic.extract_all_objects(recursive: false)],
  output: 'versions.map',
  command: [find_program('add-private-node'), '@INPUT@'],
  capture: true,
)
shared = {
  'dependencies': library_dependencies,
  'install': true,
  'install_dir': library_directory,
  # Its threads may outlive the last engine, so dlclose must leave it loaded.
  'link_args': ['-Wl,-z,nodelete,-Bsymbolic', '-Wl,--version-script=' + version_script.full_path()],
  'link_depends': version_script,
  'link_whole': [archive, arithmetic],
}
if get_option('wheel')
  # A wheel has no links. And the loader takes any loaded library of the same name for this one, so
  # the name has the release in it.
  libweightfs = shared_library('weightfs-' + meson.project_version(), kwargs: shared)
  library_name = 'libweightfs-@0@.so'.format(meson.project_version())
else
  libweightfs = shared_library('weightfs', version: meson.project_version(), kwargs: shared)
  library_name = 'libweightfs.so.0'
  install_subdir('../include/weightfs', install_dir: get_option('includedir'))
  import('pkgconfig').generate(
    name: 'weightfs',
    description: 'Loads model weights into host and GPU memory',
    libraries: '-L${libdir} -lweightfs',
  )
endif

public_interface = declare_dependency(link_with: libweightfs, include_directories: '../include')
# For the two programs. Without -fPIC they would get their own copies of the library's tables, at
# other addresses than the library sees.
private_interface = declare_dependency(compile_args: '-fPIC', link_with: libweightfs, dependencies: library_dependencies)
program = {
  'implicit_include_directories': false,
  'install': true,
  'install_dir': program_directory,
  'install_rpath': is_system_prefix ? '' : '$ORIGIN' / relative['programs to library'],
}

# The library finds the daemon, and what `run` preloads, from where it lies itself.
foreach name, target : {'weightfs': '../fs/weightfs', 'run': '../preload'}
  custom_target('link-' + name, build_by_default: true, command: ['ln', '-sfT', target, '@OUTPUT@'], output: name)
endforeach

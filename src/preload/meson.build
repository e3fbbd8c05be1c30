# One directory holds all that `weightfsctl run` needs. The library enters programs that have no
# sanitizer, and its dlsym has to end in a jump. interpose.h says why it is not linked to libc.
foreign_flags = ['-O2', '-fno-sanitize=all']
run_stats_source = files('run_stats.c')
preload = shared_module(
  'weightfs-run',
  'ending.c',
  'hooks.c',
  'interpose.c',
  'intercepted_copy.c',
  run_stats_source,
  '../base/hash.c',
  c_args: foreign_flags + ['-ffunction-sections', '-DWFS_LIBRARY_NAME="@0@"'.format(library_name)],
  dependencies: includes,
  gnu_symbol_visibility: 'hidden',
  implicit_include_directories: false,
  link_args: foreign_flags + [
    '-nodefaultlibs',
    '-Wl,-Bsymbolic,--gc-sections,--version-script=' + meson.current_source_dir() / 'versions.map',
    '-Wl,--no-as-needed,-l:libdl.so.2',
    '-lgcc',
  ],
  link_depends: 'versions.map',
)

# A folder for each name that glibc's loader has for a processor.
platforms = {host_machine.cpu(): preload}
if host_machine.cpu_family() == 'x86_64'
  empty = shared_module(
    'weightfs-run-32',
    'empty.c',
    c_args: foreign_flags + '-m32',
    link_args: foreign_flags + ['-m32', '-nostdlib', '-s'],
  )
  platforms = {'x86_64': preload, 'haswell': preload, 'xeon_phi': preload, 'i686': empty}
endif
foreach platform, library : platforms
  custom_target(
    'preload-for-' + platform,
    command: ['install', '-D', '@INPUT@', '@OUTPUT@/libweightfs-run.so'],
    input: library,
    install: true,
    install_dir: run_directory,
    install_tag: 'runtime',
    output: platform,
  )
endforeach

foreach file : ['safetensors_hook.py', 'share_hook.py', 'sitecustomize.py']
  import('fs').copyfile(file)
  install_data(file, install_dir: run_directory, install_tag: 'runtime')
endforeach

if not get_option('wheel')
  custom_target(
    'link-for-preload',
    build_by_default: true,
    command: ['ln', '-sfr', '@INPUT@', '@OUTPUT@'],
    input: libweightfs,
    output: 'libweightfs.so.0',
  )
  install_symlink('libweightfs.so.0', install_dir: run_directory, pointing_to: '../libweightfs.so.0')
endif

project(
  'weightfs',
  'c',
  version: '0.2.0',
  license: 'MIT',
  meson_version: '>=1.0',
  default_options: ['c_std=gnu17', 'warning_level=2', 'buildtype=debugoptimized'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-D_FILE_OFFSET_BITS=64',
  '-DWFS_VERSION="@0@"'.format(meson.project_version()),
  # The same results on Arm as on x86-64: there a char has no sign, and the compiler would fuse a
  # multiplication and an addition, which rounds once where the references round twice.
  '-fsigned-char',
  '-ffp-contract=off',
  cc.get_supported_arguments(
    '-Wformat=2',
    '-Wmissing-prototypes',
    '-Wshadow',
    '-Wstrict-prototypes',
    '-Wvla',
    '-Wno-format-nonliteral',
    '-Wno-missing-field-initializers',
    '-Wno-unused-parameter',
  ),
  language: 'c',
)

# The wheel keeps everything in one folder of the package, which therefore works wherever it lies.
prefix = get_option('prefix')
if get_option('wheel')
  wheel_python = import('python').find_installation(pure: false)
  library_directory = wheel_python.get_install_dir(subdir: 'weightfs/libexec')
  program_directory = library_directory
  run_directory = library_directory
else
  library_directory = get_option('libdir')
  program_directory = get_option('bindir')
  run_directory = library_directory / 'weightfs'
endif
# The parts find each other by relative paths, so an installation can be moved.
is_system_prefix = prefix == '/usr' and not get_option('wheel')
relative_path = ['realpath', '--canonicalize-missing', '--no-symlinks', '--relative-to']
relative = {}
foreach name, ends : {
  'library to run': [library_directory, run_directory],
  'programs to library': [program_directory, library_directory],
}
  relative += {name: run_command(relative_path, prefix / ends[0], prefix / ends[1], check: true).stdout().strip()}
endforeach

internal = {'implicit_include_directories': false, 'pic': true}
# With -Bsymbolic, this makes the library's calls to its own exported functions direct.
direct_calls = ['-fno-semantic-interposition']
includes = declare_dependency(include_directories: include_directories('src', 'src/include'))
threads = dependency('threads')
jansson = dependency('jansson', version: '>=2.13')
library_dependencies = [
  includes,
  threads,
  jansson,
  cc.find_library('dl', required: false),
  dependency('expat'),
  # Only its headers: the library is loaded when the first URL is.
  dependency('libcurl', version: '>=7.66').partial_dependency(compile_args: true, includes: true),
  dependency('libpcre2-8', version: '>=10.30'),
  dependency('libxxhash', version: '>=0.8'),
  dependency('minizip'),
  dependency('nettle'),
  dependency('numa'),
  dependency('zlib'),
]

# Each of these adds its files, and the last makes libweightfs of them.
library_sources = []
subdir('src/base')
subdir('src/os')
subdir('src/source')
subdir('src/decode')
subdir('src/layout')
subdir('src/format')
subdir('src/discover')
subdir('src/backend')
subdir('src/service')
subdir('src/lib')

subdir('src/fs')
subdir('src/preload')
subdir('src/ctl')
if get_option('wheel')
  subdir('src/launcher')
else
  subdir('data')
endif
subdir('man')
subdir('src/python')
subdir('tests')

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

internal = {'gnu_symbol_visibility': 'hidden', 'implicit_include_directories': false, 'pic': true}
includes = declare_dependency(include_directories: include_directories('src', 'src/include'))
threads = dependency('threads')
jansson = dependency('jansson', version: '>=2.13')
numa = dependency('numa')
zlib = dependency('zlib')
minizip = dependency('minizip')

program_directory = get_option('bindir')
run_directory = get_option('libdir') / 'weightfs'
if get_option('wheel')
  wheel_python = import('python').find_installation(pure: false)
  # A wheel's data goes to the prefix, so a program finds it whatever Python that has.
  run_directory = get_option('datadir') / 'libexec/weightfs'
endif

subdir('src/base')
subdir('src/os')
subdir('src/layout')
subdir('src/format')
subdir('src/backend')
subdir('src/service')
subdir('src/fs')
# The client starts the `weightfs` that lies beside it, so in the build directory a link does.
link_to_weightfs = {
  'command': ['ln', '-sfr', '@INPUT@', '@OUTPUT@'],
  'input': weightfs,
  'output': 'weightfs',
  'build_by_default': true,
}
subdir('src/lib')
subdir('src/preload')
subdir('src/ctl')
if not get_option('wheel')
  subdir('data')
  subdir('man')
endif
subdir('src/python')
subdir('tests')

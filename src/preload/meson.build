# One directory holds all that `weightfsctl run` needs.
preload = shared_module(
  'weightfs-run',
  'hooks.c',
  'offer.c',
  '../base/hash.c',
  # It enters programs that have no sanitizer, and its dlsym has to end in a jump.
  c_args: ['-O2', '-fno-sanitize=all'],
  dependencies: [includes, threads, cc.find_library('dl', required: false)],
  gnu_symbol_visibility: 'hidden',
  implicit_include_directories: false,
  install: true,
  install_dir: run_directory,
  link_args: ['-fno-sanitize=all', '-Wl,-Bsymbolic', '-Wl,-z,defs'],
)
foreach file : ['safetensors_hook.py', 'sitecustomize.py']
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

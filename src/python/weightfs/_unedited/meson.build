modules = [
  '__init__.py',
  'converted.py',
  'explicit.py',
  'first_write.py',
  'holdings.py',
  'lazy.py',
  'loads.py',
  'moves.py',
  'operators.py',
  'report.py',
  'start.py',
  'stored.py',
  'torch_hooks.py',
  'wrapping.py',
]
foreach file : modules
  import('fs').copyfile(file)
endforeach
python.install_sources(modules, subdir: 'weightfs/_unedited')

# It enters programs that have no sanitizer.
shared_module(
  '_first_write',
  '../../first_write.c',
  c_args: ['-fexceptions', '-fno-sanitize=all'],
  dependencies: [threads, cc.find_library('dl', required: false)],
  gnu_symbol_visibility: 'hidden',
  implicit_include_directories: false,
  install: true,
  install_dir: python.get_install_dir(subdir: 'weightfs/_unedited'),
  install_tag: 'python-runtime',
  link_args: '-fno-sanitize=all',
  name_prefix: '',
)

modules = [
  '__init__.py',
  'first_write.py',
  'guards.py',
  'holdings.py',
  'lazy.py',
  'models.py',
  'operators.py',
  'report.py',
  'wrapping.py',
]
foreach file : modules
  import('fs').copyfile(file)
endforeach
python.install_sources(modules, subdir: 'weightfs/_cow')

# It enters programs that have no sanitizer.
shared_module(
  '_first_write',
  first_write_sources,
  c_args: ['-fexceptions', '-fno-sanitize=all'],
  dependencies: [threads, cc.find_library('dl', required: false)],
  gnu_symbol_visibility: 'hidden',
  implicit_include_directories: false,
  install: true,
  install_dir: python.get_install_dir(subdir: 'weightfs/_cow'),
  install_tag: 'python-runtime',
  link_args: '-fno-sanitize=all',
  name_prefix: '',
)

modules = [
  '__init__.py',
  'converted.py',
  'explicit.py',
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

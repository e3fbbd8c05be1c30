modules = [
  '__init__.py',
  'converted.py',
  'loads.py',
  'moves.py',
  'start.py',
  'stored.py',
  'torch_hooks.py',
]
foreach file : modules
  import('fs').copyfile(file)
endforeach
python.install_sources(modules, subdir: 'weightfs/_unedited')

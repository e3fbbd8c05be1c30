modules = [
  '__init__.py',
  'checkpoint.py',
  'dtypes.py',
  'frameworks.py',
  'group.py',
  'loading.py',
  'paths.py',
  'plan.py',
  'prefetching.py',
  'progress.py',
  'waiting.py',
]
foreach file : modules
  import('fs').copyfile(file)
endforeach
python.install_sources(modules, subdir: 'weightfs/_load')

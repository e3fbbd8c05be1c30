modules = [
  '__init__.py',
  'attach.py',
  'changes.py',
  'keys.py',
  'pickling.py',
  'publishing.py',
]
foreach file : modules
  import('fs').copyfile(file)
endforeach
python.install_sources(modules, subdir: 'weightfs/_share')

python = import('python').find_installation(pure: false, required: get_option('python'))
if not python.found()
  subdir_done()
endif
python_library = python.dependency(version: '>=3.10', required: get_option('python'))
if not python_library.found()
  subdir_done()
endif
python_headers = python_library.partial_dependency(compile_args: true, includes: true).as_system()
if not cc.has_header('Python.h', dependencies: python_headers, required: get_option('python'))
  subdir_done()
endif

native_sources = files(
  'native/checkpoint.c',
  'native/copy.c',
  'native/dlpack.c',
  'native/entry.c',
  'native/memory.c',
  'native/module.c',
  'native/plan.c',
)
first_write_sources = files('first_write/redirect.c', 'first_write/turns.c', 'first_write/waits.c')
subdir('weightfs')

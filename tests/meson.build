cmocka = dependency('cmocka', required: get_option('tests'))
if cmocka.found()
  subdir('unit')
endif

if not get_option('tests').disabled() and import('fs').exists('gpu/double/meson.build')
  subdir('gpu/double')
endif

cmocka = dependency('cmocka', required: get_option('tests'))
if cmocka.found()
  subdir('unit')
endif

if not get_option('tests').disabled()
  subdir('bench')
  subdir('faulty')
  subdir('fuzz')
  subdir('numa')
  subdir('remote')
  if with_cuda
    subdir('gpu/fake_driver')
  endif
endif

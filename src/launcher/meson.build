foreach name : ['weightfs', 'weightfsctl']
  executable(
    name,
    'launcher.c',
    c_args: '-DWFS_PROGRAM="@0@"'.format(name),
    implicit_include_directories: false,
    install: true,
  )
endforeach

scdoc = find_program('scdoc', required: get_option('man'))
man_directory = get_option('mandir')
if get_option('wheel')
  # A wheel's data goes to the environment's top, and man looks in ../share/man from each folder of
  # the PATH.
  man_directory = get_option('datadir') / 'share/man'
endif
if scdoc.found()
  foreach page : ['weightfs.1', 'weightfsctl.1', 'weightfs.5']
    custom_target(
      input: page + '.scd',
      output: page,
      command: scdoc,
      feed: true,
      capture: true,
      install: true,
      install_dir: man_directory / ('man' + page.split('.')[1]),
    )
  endforeach
endif

scdoc = find_program('scdoc', required: get_option('man'))
if scdoc.found()
  foreach page : ['weightfs.1', 'weightfsctl.1', 'weightfs.5']
    custom_target(
      input: page + '.scd',
      output: page,
      command: scdoc,
      feed: true,
      capture: true,
      install: true,
      install_dir: get_option('mandir') / 'man' + page.split('.')[1],
    )
  endforeach
endif

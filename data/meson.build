foreach command : ['weightfs', 'weightfsctl']
  install_data(
    command + '.bash',
    install_dir: get_option('datadir') / 'bash-completion/completions',
    rename: command,
  )
endforeach

foreach unit, scope : {'weightfs@.service': 'system', 'weightfs.service': 'user'}
  configure_file(
    input: unit + '.in',
    output: unit,
    configuration: {'bindir': get_option('prefix') / get_option('bindir')},
    install_dir: 'lib/systemd' / scope,
  )
endforeach

foreach command : ['weightfs', 'weightfsctl']
  install_data(
    command + '.bash',
    install_dir: get_option('datadir') / 'bash-completion/completions',
    rename: command,
  )
endforeach

configure_file(
  input: 'weightfs@.service.in',
  output: 'weightfs@.service',
  configuration: {'bindir': get_option('prefix') / get_option('bindir')},
  install_dir: 'lib/systemd/system',
)

# Each NAME is a cmocka program, test_NAME.c.
unit_tests = [
  'abi',
  'acl',
  'admission',
  'balancer',
  'blocks',
  'decoder',
  'dtype',
  'file',
  'hash',
  'json',
  'json_scan',
  'layout',
  'mapping',
  'names',
  'operations',
  'parallel',
  'processors',
  'settings',
  'slab',
  'text',
]

scratch = static_library('scratch', 'scratch.c', dependencies: [includes, cmocka])

foreach name : unit_tests
  program = executable(
    'test_' + name,
    'test_' + name + '.c',
    dependencies: [internals, cmocka],
    link_with: scratch,
  )
  test(name, program, suite: 'unit', timeout: 120)
endforeach

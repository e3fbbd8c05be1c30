os_library = static_library(
  'os',
  'acl.c',
  'daemonize.c',
  'cgroup.c',
  'background_call.c',
  'mapping.c',
  'no_fork.c',
  'numa.c',
  'pages.c',
  'parallel.c',
  'process.c',
  'socket.c',
  'threads.c',
  'watch.c',
  dependencies: [base, numa],
  kwargs: internal,
)
os = declare_dependency(link_with: os_library, dependencies: [base, numa])

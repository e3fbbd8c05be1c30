executable('faultyfs', 'faultyfs.c', dependencies: [includes, dependency('fuse3'), threads])
shared_module('failmalloc', 'failmalloc.c')
shared_module('abortread', 'abortread.c')
shared_module('nfsacl', 'nfsacl.c')
shared_module('neighbour', 'neighbour.c')
# A sanitizer calls its mkdir before any sanitized code can run.
shared_module('journal', 'journal.c', c_args: '-fno-sanitize=all', link_args: '-fno-sanitize=all')
shared_module('limiter', 'limiter.c', c_args: '-fno-sanitize=all', link_args: '-fno-sanitize=all')
executable('slowstore', 'slowstore.c', dependencies: internals)

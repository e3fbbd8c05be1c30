executable('faultyfs', 'faultyfs.c', dependencies: [includes, dependency('fuse3'), threads])
shared_module('failmalloc', 'failmalloc.c')
shared_module('abortread', 'abortread.c')
shared_module('nfsacl', 'nfsacl.c')

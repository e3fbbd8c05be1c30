executable('reader', 'reader.c', dependencies: internals)

executable('placement', 'placement.c', dependencies: internals)

executable('placement', 'placement.c', dependencies: client)

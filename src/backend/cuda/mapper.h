/* A thread that maps a series' windows before they are wanted, also between its pieces.
 *
 * Filling a window's page tables takes half as long as registering it, or more, and unlike that
 * holds up nobody. Registering here too gains nothing, since it holds up the program's own calls.
 * So the thread calls no CUDA. It ends soon after the series pauses. */
#pragma once

#include "backend/cuda/pins.h"

wfs_mapper *wfs_mapper_new(wfs_gpu *gpu);
void wfs_mapper_free(wfs_mapper *mapper);
/* The caller is at WINDOW, of a grid of SIZE: those after it come next. Returns its pin, mapped and
 * not registered, if the mapper has made that. */
wfs_pin *wfs_mapper_visit(wfs_mapper *mapper, const wfs_pages *window, uint64_t size);

/* A thread that maps a series' windows before they are wanted, also between its pieces.
 *
 * Filling a window's page tables takes half as long as registering it, or more, and unlike that
 * holds up nobody. Registering here too gains nothing, since it holds up the program's own calls.
 * So the thread calls no CUDA. It ends soon after the series pauses. */
#pragma once

#include "backend/cuda/upload/pins.h"

/* Windows: a layer or so, within which programs take tensors in any order. */
#define WFS_SERIES_AHEAD 8

typedef struct wfs_mapper {
    wfs_pins *pins;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    wfs_pages next; /* has a reference to its source while the thread runs */
    uint64_t size;
    size_t wanted;  /* windows from `next` on */
    wfs_pages busy; /* being mapped, if it has a source */
    wfs_pin *ready[2 * WFS_SERIES_AHEAD];
    size_t made;
} wfs_mapper;

void wfs_mapper_init(wfs_mapper *mapper, wfs_pins *pins);
/* Waits for the thread. */
void wfs_mapper_clear(wfs_mapper *mapper);
/* The caller is at WINDOW, of a grid of SIZE: those after it come next. Returns its pin, mapped and
 * not registered, if the mapper has made that. */
wfs_pin *wfs_mapper_visit(wfs_mapper *mapper, const wfs_pages *window, uint64_t size);

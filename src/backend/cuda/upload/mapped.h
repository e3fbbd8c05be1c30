/* The mapped path: cached pages go to the GPU with no copy by the processor.
 *
 * The sender deals out windows. A reader maps each, and fills its page tables. The sender then
 * registers it with the driver, and queues its copies. A window that proves not to be cached, or
 * that cannot be registered, is left to the staged path. */
#pragma once

#include "backend/cuda/upload/mapper.h"
#include "backend/cuda/upload/state.h"

/* Windows that are dealt but not sent: the next is always ready when a registration ends. */
#define WFS_WINDOWS_AHEAD 3

/* A span whose bytes lie in order, and close together, in one file. It is the reader's that takes
 * its job, until `is_ready`. */
typedef struct wfs_window {
    wfs_span span; /* with a reason if it has to be staged after all */
    wfs_pages pages;
    wfs_pin *pin;
    atomic_bool is_ready;
} wfs_window;

typedef struct wfs_mapped {
    wfs_upload_jobs jobs;
    wfs_window windows[WFS_WINDOWS_AHEAD];

    /* Fixed once it has begun. */
    wfs_upload_state *state;
    wfs_pins *pins;
    wfs_mapper *mapper;
    bool wants_side; /* the side context is there, or worth its making */
    bool has_consumer;
    CUfunction kernel;     /* that copies the pages, in the side context; NULL for a copy engine */
    bool shares;           /* staging may take what could be mapped */
    bool stages_meanwhile; /* while the side context is made, on the other processors */
    bool is_on_grid;       /* so that later copies find the windows' pins */
    bool has_no_reader; /* the mapper makes the windows, since starting a reader takes too long */

    /* The sender's. */
    wfs_reason unmappable; /* why nothing more of this copy can be mapped */
    CUresult refusal;
    double registering;   /* seconds in all */
    uint64_t window_size; /* of the last one dealt */
} wfs_mapped;

/* Chooses between the paths as far as the settings do, and sets the state's `io`. The first five
 * fixed members are set already. */
void wfs_mapped_begin(wfs_mapped *self);
/* Why what lies at the cursor is not offered to the mapped path now, if it is not. */
wfs_reason wfs_mapped_obstacle(const wfs_mapped *self);
/* Deals windows from the cursor, and skips what lies between them. */
void wfs_mapped_deal(wfs_mapped *self, size_t readers);
/* A reader's part: false if there was no job. */
bool wfs_mapped_prepare(wfs_mapped *self);
/* Registers and sends the next window if it is ready and due, and returns 1; else 0. */
int wfs_mapped_send(wfs_mapped *self, wfs_error *error);
/* While the link is busy with the last of a series' piece, registers what the next may need. */
void wfs_mapped_look_ahead(wfs_mapped *self);
/* The bytes that should be in flight before the next window is registered; 0 if there is none. */
uint64_t wfs_mapped_backlog(const wfs_mapped *self);

/* How a copy shares its bytes between the two paths, by what each achieves. Arithmetic only.
 *
 * Mapping costs the least processor time, so it goes first, and staging fills the time for which
 * it would leave the link idle. But the driver takes no other call while it registers a window. So
 * a window may take only as long as the staging ring lasts, and where that is still slower than
 * staging alone promises to be, mapping pauses, for as long as staging keeps that promise. On ample
 * processors it is the other way round: staging goes first, and mapping joins it if both would be
 * faster. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What a GPU remembers from one copy to the next. Zero is a fresh one. Times are in seconds, and
 * rates in bytes a second. */
typedef struct wfs_balancer {
    double register_rate;
    double reader_rate; /* one thread's, as it stages */
    double shared_rate; /* of both paths together */
    double paused_until;
    double needed_until; /* mapping is, since staging alone reached only this rate: */
    double alone_rate;
    unsigned doubt; /* grows with each period in which staging alone would have been faster */
    struct wfs_period {
        double length;
        double starved; /* in registrations at whose end the link was idle */
        uint64_t sent;
    } period, alone; /* with mapping, and without */
} wfs_balancer;

/* One registration, and what has happened since the one before it in this copy. */
typedef struct wfs_balancer_step {
    double now;
    double elapsed;
    uint64_t sent; /* on both paths */
    uint64_t window;
    double registering;
    double blocked; /* registering, and making room within host_limit= */
    bool is_link_idle;
    double reader_rate; /* in this copy so far; 0 if unknown */
    size_t processors;  /* that could stage */
} wfs_balancer_step;

void wfs_balancer_note(wfs_balancer *balancer, const wfs_balancer_step *step);
/* While mapping was paused, SENT bytes were staged in the ELAPSED seconds up to NOW. */
void wfs_balancer_note_alone(wfs_balancer *balancer, double now, double elapsed, uint64_t sent);
/* Whether mapping is, where PROCESSORS could stage. */
bool wfs_balancer_is_paused(const wfs_balancer *balancer, double now, size_t processors);
/* The bytes of a ring of at most MOST that READERS need beside mapping. */
uint64_t wfs_balancer_ring(size_t readers, uint64_t most);
/* The size of the window after one of PREVIOUS bytes (0 at first), while LEFT are still to deal
 * out, and READERS threads stage through a ring of RING bytes. */
uint64_t wfs_balancer_window(const wfs_balancer *balancer, uint64_t previous, uint64_t left,
                             size_t readers, uint64_t ring);
/* The bytes in flight that keep the link busy while WINDOW is registered. */
uint64_t wfs_balancer_backlog(const wfs_balancer *balancer, uint64_t window);
/* The bytes that keep one reader busy meanwhile. */
uint64_t wfs_balancer_reading(const wfs_balancer *balancer, uint64_t window);

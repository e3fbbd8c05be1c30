#include "backend/cuda/upload/balancer.h"

#include "os/pages.h"

/* Each registration costs about 70 microseconds more than its pages do. The first window is small
 * all the same, to start the link soon, and so are the last, whose copies overlap nothing. */
#define MIN_WINDOW (4 * WFS_MIB)
#define MAX_WINDOW (128 * WFS_MIB)
/* Smaller ones would spare the ring, but leave mapping mostly its overhead. */
#define MIN_STEADY_WINDOW (24 * WFS_MIB)

/* Bytes a second: guesses on the safe side, which only size things. */
#define LINK_RATE 56e9     /* PCIe 5 */
#define STAGING_RATE 28e9  /* the most that staging has to add to mapping */
#define REGISTER_RATE 25e9 /* these two until they have been measured */
#define READER_RATE 3e9

/* The ring holds what is travelling, what waits for that, and what is being read. */
#define RING_PARTS 3
/* More would allow longer windows, but a process's first copy pays 0.25 ms for each MiB. */
#define RING_FOR_A_READER (8 * WFS_MIB)
/* Registrations' worth of work that a reader has waiting. */
#define READING_AHEAD 1.5

/* Seconds. */
#define PERIOD 0.005
#define ALONE_PERIOD 0.02
#define PAUSE 0.5
/* Or this many times the period that led to it, so that trying again costs little. */
#define PAUSE_PERIODS 30
/* A bad period adds the first to the doubt, and a good one takes 1 off. One or two may be a hiccup,
 * and on few processors a wrong pause costs much. */
#define BAD_PERIOD 2
#define MAX_DOUBT 4
/* Staging takes several times the processor time, so once it has been tried, it has to have been
 * this much faster. Its readers' promise needs no margin: they are slower beside mapping. */
#define MARGIN 1.2
/* What both paths together reach, for mapping's own rate. */
#define SHARING_GAIN 1.3
/* Of the time: a sign that mapping, and not the link, sets the pace. */
#define STARVED_SHARE 0.25
/* With so many, staging alone is usually faster than both paths, which slow each other. */
#define AMPLE_PROCESSORS 14
/* The weight of the newest measurement. */
#define SMOOTHING 0.25

static double register_rate(const wfs_balancer *balancer)
{
    return balancer->register_rate > 0 ? balancer->register_rate : REGISTER_RATE;
}

static double reader_rate(const wfs_balancer *balancer)
{
    return balancer->reader_rate > 0 ? balancer->reader_rate : READER_RATE;
}

static bool is_worse_than_staging(const wfs_balancer *balancer, const wfs_balancer_step *step)
{
    const struct wfs_period *period = &balancer->period;
    double promised = step->now < balancer->needed_until
                          ? balancer->alone_rate / MARGIN
                          : balancer->reader_rate * (double)step->processors;
    return period->starved > period->length * STARVED_SHARE &&
           promised * period->length > (double)period->sent;
}

void wfs_balancer_note(wfs_balancer *balancer, const wfs_balancer_step *step)
{
    if (step->reader_rate > 0)
        balancer->reader_rate = step->reader_rate;
    if (step->registering > 0) {
        double before = 1 / register_rate(balancer);
        double cost = step->registering / (double)step->window;
        balancer->register_rate = 1 / (before + (cost - before) * SMOOTHING);
    }
    struct wfs_period *period = &balancer->period;
    period->length += step->elapsed;
    period->sent += step->sent;
    period->starved += step->is_link_idle ? step->blocked : 0;
    if (period->length < PERIOD)
        return;
    bool is_bad = is_worse_than_staging(balancer, step);
    double pause = period->length * PAUSE_PERIODS;
    double rate = (double)period->sent / period->length;
    balancer->shared_rate +=
        (rate - balancer->shared_rate) * (balancer->shared_rate > 0 ? SMOOTHING : 1);
    *period = (struct wfs_period){0};
    balancer->doubt =
        is_bad ? balancer->doubt + BAD_PERIOD : balancer->doubt - (balancer->doubt > 0);
    if (balancer->doubt > MAX_DOUBT) {
        balancer->paused_until = step->now + (pause > PAUSE ? pause : PAUSE);
        balancer->doubt = 0;
    }
}

void wfs_balancer_note_alone(wfs_balancer *balancer, double now, double elapsed, uint64_t sent)
{
    struct wfs_period *alone = &balancer->alone;
    alone->length += elapsed;
    alone->sent += sent;
    if (alone->length < ALONE_PERIOD)
        return;
    balancer->alone_rate = (double)alone->sent / alone->length;
    /* The periods that led to the pause may have been slowed by the ring's first use. */
    bool has_lost =
        now < balancer->paused_until && (balancer->alone_rate < balancer->shared_rate ||
                                         balancer->alone_rate < balancer->register_rate);
    if (has_lost)
        balancer->paused_until = 0;
    if (has_lost || balancer->alone_rate < register_rate(balancer) * SHARING_GAIN)
        balancer->needed_until = now + PAUSE;
    *alone = (struct wfs_period){0};
}

bool wfs_balancer_is_paused(const wfs_balancer *balancer, double now, size_t processors)
{
    return now < balancer->paused_until ||
           (processors >= AMPLE_PROCESSORS && now >= balancer->needed_until);
}

uint64_t wfs_balancer_ring(size_t readers, uint64_t most)
{
    return wfs_min(readers * RING_FOR_A_READER, most);
}

uint64_t wfs_balancer_window(const wfs_balancer *balancer, uint64_t previous, uint64_t left,
                             size_t readers, uint64_t ring)
{
    uint64_t window = wfs_min(wfs_min(2 * previous, left / 2), MAX_WINDOW);
    double supply = (double)readers * reader_rate(balancer);
    if (readers) {
        double lasts = (double)wfs_balancer_ring(readers, ring) / RING_PARTS /
                       (supply < STAGING_RATE ? supply : STAGING_RATE);
        window = wfs_min(window,
                         wfs_max((uint64_t)(lasts * register_rate(balancer)), MIN_STEADY_WINDOW));
    }
    return wfs_max(window - window % WFS_HUGE_PAGE, MIN_WINDOW);
}

/* One window more, since a copy counts whole until it has ended. */
uint64_t wfs_balancer_backlog(const wfs_balancer *balancer, uint64_t window)
{
    return (uint64_t)((double)window / register_rate(balancer) * LINK_RATE) + window;
}

uint64_t wfs_balancer_reading(const wfs_balancer *balancer, uint64_t window)
{
    return (uint64_t)((double)window / register_rate(balancer) * reader_rate(balancer) *
                      READING_AHEAD);
}

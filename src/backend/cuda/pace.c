#include "backend/cuda/pace.h"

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
/* Registrations' worth of work that a reader has waiting. */
#define READING_AHEAD 1.5

/* Seconds. */
#define PERIOD 0.005
#define PAUSE 0.5
/* Or this many times the period that led to it, so that trying again costs little. */
#define PAUSE_PERIODS 30
/* A bad period adds the first to the doubt, and a good one takes 1 off. One or two may be a hiccup,
 * and on few processors a wrong pause costs much. */
#define BAD_PERIOD 2
#define MAX_DOUBT 4
/* Staging takes several times the processor time, so it has to promise this much more. */
#define MARGIN 1.2
/* Signs that mapping, and not the link, sets the pace: of the time, and of the bytes. */
#define STARVED_SHARE 0.25
#define STAGED_SHARE 0.33
/* With so many, staging alone has twice the readers that it has beside mapping. Where it does most
 * of the work it is then faster, whatever their rate promises while registering slows them. */
#define AMPLE_PROCESSORS 14
/* The weight of the newest measurement. */
#define SMOOTHING 0.25

static double register_rate(const wfs_pace *pace)
{
    return pace->register_rate > 0 ? pace->register_rate : REGISTER_RATE;
}

static double reader_rate(const wfs_pace *pace)
{
    return pace->reader_rate > 0 ? pace->reader_rate : READER_RATE;
}

static bool is_worse_than_staging(const wfs_pace *pace, size_t processors)
{
    const struct wfs_period *period = &pace->period;
    double sent = (double)period->sent;
    double staged = processors >= AMPLE_PROCESSORS ? (double)period->staged : 0;
    bool is_behind =
        period->starved > period->length * STARVED_SHARE || staged > sent * STAGED_SHARE;
    double promised = pace->reader_rate * (double)processors * period->length;
    return staged > sent / 2 || (is_behind && promised > sent * MARGIN);
}

void wfs_pace_note(wfs_pace *pace, const wfs_pace_step *step)
{
    if (step->reader_rate > 0)
        pace->reader_rate = step->reader_rate;
    if (step->registering > 0) {
        double before = 1 / register_rate(pace);
        double cost = step->registering / (double)step->window;
        pace->register_rate = 1 / (before + (cost - before) * SMOOTHING);
    }
    struct wfs_period *period = &pace->period;
    period->length += step->elapsed;
    period->sent += step->sent;
    period->staged += step->staged;
    period->starved += step->is_link_idle ? step->blocked : 0;
    if (period->length < PERIOD)
        return;
    bool is_bad = is_worse_than_staging(pace, step->processors);
    double pause = period->length * PAUSE_PERIODS;
    *period = (struct wfs_period){0};
    pace->doubt = is_bad ? pace->doubt + BAD_PERIOD : pace->doubt - (pace->doubt > 0);
    if (pace->doubt > MAX_DOUBT) {
        pace->paused_until = step->now + (pause > PAUSE ? pause : PAUSE);
        pace->doubt = 0;
    }
}

uint64_t wfs_pace_window(const wfs_pace *pace, uint64_t previous, uint64_t left, size_t readers,
                         uint64_t ring)
{
    uint64_t window = wfs_min(wfs_min(2 * previous, left / 2), MAX_WINDOW);
    double supply = (double)readers * reader_rate(pace);
    if (readers) {
        double lasts = (double)ring / RING_PARTS / (supply < STAGING_RATE ? supply : STAGING_RATE);
        window =
            wfs_min(window, wfs_max((uint64_t)(lasts * register_rate(pace)), MIN_STEADY_WINDOW));
    }
    return wfs_max(window - window % WFS_HUGE_PAGE, MIN_WINDOW);
}

/* One window more, since a copy counts whole until it has ended. */
uint64_t wfs_pace_backlog(const wfs_pace *pace, uint64_t window)
{
    return (uint64_t)((double)window / register_rate(pace) * LINK_RATE) + window;
}

uint64_t wfs_pace_reading(const wfs_pace *pace, uint64_t window)
{
    return (uint64_t)((double)window / register_rate(pace) * reader_rate(pace) * READING_AHEAD);
}

/* The parallel loop: the steps that ran are the first so many, and each ran once. */
#include "scratch.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "os/parallel.h"
#include "os/threads.h"

#define STEPS 1000

typedef struct record {
    atomic_int runs[STEPS];
    uint64_t fails_from;
    pthread_t caller;
    atomic_bool is_slow;
    bool watched_elsewhere;
} record;

static atomic_uint_fast64_t counted;

static int step(void *context, uint64_t number, void *scratch, wfs_error *error)
{
    record *r = context;
    r->runs[number]++;
    ++*(uint64_t *)scratch;
    if (r->is_slow)
        wfs_sleep(0.02);
    if (number < r->fails_from)
        return 0;
    /* The lowest number fails last. */
    if (number == r->fails_from)
        wfs_sleep(0.02);
    return wfs_fail(error, EDOM, "step %d", (int)number);
}

static void add_up(void *scratch)
{
    counted += *(uint64_t *)scratch;
}

static bool stop(void *context)
{
    record *r = context;
    r->watched_elsewhere |= !pthread_equal(pthread_self(), r->caller);
    return true;
}

static int run(record *r, uint64_t count, uint64_t *started, wfs_error *error)
{
    wfs_loop loop = {step, r, count, 4, .scratch_size = sizeof(uint64_t), .clear_scratch = add_up};
    if (r->is_slow)
        loop.watch = stop;
    r->caller = pthread_self();
    counted = 0;
    int result = wfs_loop_run(&loop, started, error);
    for (size_t i = 0; i < STEPS; i++)
        assert_int_equal(r->runs[i], i < *started);
    assert_int_equal(counted, *started);
    return result;
}

static void every_step_runs_once(void **state)
{
    static const uint64_t counts[] = {0, 1, 2, STEPS};
    for (size_t i = 0; i < COUNT(counts); i++) {
        uint64_t started;
        assert_int_equal(run(&(record){.fails_from = STEPS}, counts[i], &started, NULL), 0);
        assert_int_equal(started, counts[i]);
    }
}

static void the_lowest_failure_is_reported_and_ends_the_loop(void **state)
{
    uint64_t started;
    wfs_error error;
    assert_int_equal(run(&(record){.fails_from = 10}, STEPS, &started, &error), -EDOM);
    assert_string_equal(error.message, "step 10");
    assert_in_range(started, 11, 14);
}

static void the_caller_watches_and_can_stop_it(void **state)
{
    record r = {.fails_from = STEPS, .is_slow = true};
    uint64_t started;
    assert_int_equal(run(&r, STEPS, &started, NULL), 0);
    assert_true(started < STEPS);
    assert_false(r.watched_elsewhere);
}

static void *read_mask(void *mask)
{
    pthread_sigmask(SIG_BLOCK, NULL, mask);
    return NULL;
}

static void a_thread_takes_no_signal_but_its_faults(void **state)
{
    pthread_t thread;
    sigset_t mask;
    assert_int_equal(wfs_thread_start(&thread, read_mask, &mask, NULL), 0);
    pthread_join(thread, NULL);
    assert_true(sigismember(&mask, SIGINT) && sigismember(&mask, SIGPIPE));
    assert_false(sigismember(&mask, SIGSEGV) || sigismember(&mask, SIGILL));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_step_runs_once),
        cmocka_unit_test(the_lowest_failure_is_reported_and_ends_the_loop),
        cmocka_unit_test(the_caller_watches_and_can_stop_it),
        cmocka_unit_test(a_thread_takes_no_signal_but_its_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

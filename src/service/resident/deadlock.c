#include "service/resident/deadlock.h"

#include <poll.h>

/* One who has given up may claim again before the thread that serves it has noticed. */
static bool is_being_built(const wfs_resident *copy)
{
    struct pollfd hangup = {copy->builder_socket, POLLRDHUP};
    return copy->state == WFS_RESIDENT_LOADING && copy->builder && poll(&hangup, 1, 0) <= 0;
}

static bool is_built_by(const wfs_resident *copy, uint64_t claimant)
{
    return claimant && copy->builder == claimant;
}

static void set_awaited(wfs_residents *table, uint64_t claimant, wfs_resident *awaited)
{
    for (wfs_resident *copy = table->copies; copy; copy = copy->next)
        if (is_built_by(copy, claimant))
            copy->awaited = awaited;
}

/* No wait that would close a circle begins, so the chain has an end. */
int wfs_claimant_begin_wait(wfs_resident *copy, uint64_t claimant, wfs_error *error)
{
    wfs_residents *table = copy->table;
    for (const wfs_resident *link = copy; link && is_being_built(link); link = link->awaited)
        if (is_built_by(link, claimant))
            return wfs_fail(error, EDEADLK,
                            "%s: the copy under the key \"%s\" cannot be finished before this "
                            "thread has published \"%s\", so it would wait for ever",
                            wfs_resident_name(copy), copy->key, link->key);
    set_awaited(table, claimant, copy);
    return 0;
}

void wfs_claimant_end_wait(wfs_residents *table, uint64_t claimant)
{
    set_awaited(table, claimant, NULL);
}

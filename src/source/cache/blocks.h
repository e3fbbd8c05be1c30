/* The blocks of the open objects and the runs that fetch them: the state that readers (object.c)
 * and fetching threads (fetchers.c, storing.c) share.
 *
 * wfs_blocks.lock guards every field here, and is held for every function. It is not held across a
 * request, or a read, write or flush of an object's bytes. Claims are made under it, and never
 * wait. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "source/cache/block_file.h"
#include "source/http/environment.h"
#include "source/http/message.h"

typedef enum wfs_block_state {
    WFS_BLOCK_MISSING, /* as far as this process knows */
    WFS_BLOCK_IN_RUN,
    WFS_BLOCK_WRITTEN, /* in the file and still claimed, like the next */
    WFS_BLOCK_FLUSHING,
    WFS_BLOCK_STORED,
} wfs_block_state;

typedef struct wfs_block {
    uint8_t state : 3;
    uint8_t is_announced : 1;
    uint8_t is_unread : 1; /* it was announced, is in a run, and no read has touched it */
} wfs_block;

struct wfs_object {
    LIST_ENTRY(wfs_object) link;
    const char *name;
    wfs_digest identity;
    uint64_t size;
    uint64_t longest_run;
    int (*fetch)(void *context, wfs_http_range *range, wfs_error *error);
    void *context;
    wfs_remote_settings settings;

    wfs_block *blocks;
    size_t block_count;
    /* Open while the object is, or a fetcher works for it, and unchanging meanwhile. */
    wfs_block_file file;
    bool is_open;
    bool is_abandoned;  /* by its owner, so the last fetcher frees it */
    unsigned fetchers;  /* its runs that are being fetched or stored, and its flush */
    unsigned requests;  /* those of them that use `name` and `context` */
    double write_began; /* 0 if no thread is writing to its file */
    bool has_unflushed;
    bool must_be_whole;   /* so runs wait for the disk, however slow that is */
    bool file_has_failed; /* so it is neither read nor written any more */
    bool lacks_room;      /* a run could not be cached */
    bool ignores_claims;  /* another process has kept one for too long */
    wfs_error replaced;   /* if its code is not 0 */
};

typedef struct wfs_run {
    TAILQ_ENTRY(wfs_run) link;
    struct wfs_object *object;
    size_t first;
    size_t count;
    enum {
        WFS_RUN_QUEUED,
        WFS_RUN_ACTIVE,  /* a fetcher has it */
        WFS_RUN_FETCHED, /* it is being written, or is in line for that */
        WFS_RUN_KEPT,    /* whole, and in memory alone */
        WFS_RUN_DROPPED, /* out of the list; its last reader frees it */
    } state;
    bool is_claimed;
    bool is_early; /* it was taken before runs that were announced before it */
    atomic_bool is_cancelled;
    wfs_http_range range; /* the fetcher's, but for `to` and `length`, which do not change */
    double seconds;       /* that its request took */
    size_t arrived;       /* blocks in the buffer, which readers copy without the lock */
    size_t unread;        /* its blocks that are */
    pthread_cond_t grown; /* wakes its readers */
    unsigned readers;
    wfs_error failure; /* of a dropped run, if its code is not 0 */
} wfs_run;

extern struct wfs_blocks {
    pthread_mutex_t lock;
    pthread_cond_t ended; /* a request, a write, a flush or a thread has */
    pthread_cond_t work;  /* wakes fetchers */
    LIST_HEAD(, wfs_object) objects;
    TAILQ_HEAD(, wfs_run) runs; /* the least recently used first */
    TAILQ_HEAD(wfs_announcements, wfs_announcement) announcements;
    uint64_t memory; /* of all runs */
} wfs_blocks;

static inline void wfs_blocks_lock_again(const int *unused)
{
    pthread_mutex_lock(&wfs_blocks.lock);
}

/* Releases the lock until the end of the scope. */
#define WFS_BLOCKS_UNLOCKED                                                                        \
    __attribute__((cleanup(wfs_blocks_lock_again), unused)) int unlocked_ =                        \
        pthread_mutex_unlock(&wfs_blocks.lock)

void wfs_blocks_init(void);
/* Forgets the parent's runs and claims. */
void wfs_blocks_start_afresh(void);

/* Claims the missing block FIRST and those after it that are announced or lie before END, and
 * queues a run for them. Sets *CLAIM to what became of FIRST; there is no run if that is needless
 * or taken. Fails only when memory runs out. */
int wfs_run_queue(struct wfs_object *object, size_t first, size_t end, wfs_claim *claim);
/* That which has a block in the state WFS_BLOCK_IN_RUN. */
wfs_run *wfs_run_find(const struct wfs_object *object, size_t block);
/* The next that a fetcher should take, which may be queued for it now. NULL if there is none. While
 * a cached file has MOST_RUNS on their way, the files that were announced after it come first. */
wfs_run *wfs_run_next(unsigned most_runs);
/* Its first WRITTEN blocks are in the file, and the others are missing again. */
void wfs_run_drop(wfs_run *run, size_t written);
/* Ends a reader's use. */
void wfs_run_leave(wfs_run *run);
/* Gives the buffers that wait for another run back to the system. */
void wfs_blocks_free_spares(void);

void wfs_blocks_announce(struct wfs_object *object, size_t first, size_t end);
void wfs_blocks_withdraw_announcements(struct wfs_object *object);
/* Closes the object's file, and frees the object, once each has no use left. */
void wfs_blocks_settle(struct wfs_object *object);

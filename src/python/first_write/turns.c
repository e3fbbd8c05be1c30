/* A program may write to the parts of one tensor from several threads, and may try again after it
 * ran out of memory. Torch's function for a first write allows neither, since it expects one call
 * for each storage. So threads take turns here, and a failed call is undone. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "first_write.h"

/* Of the namespace c10::impl::cow. */
#define MATERIALIZE "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"
#define MATERIALIZE_OF_2_11 "_ZN3c104impl3cow23materialize_cow_storageERNS_11StorageImplE"
#define CHECK_READ "_ZN3c104impl3cow14check_cow_readEPKNS_11StorageImplE"
#define DELETER "_ZN3c104impl3cow11cow_deleterEPv"
#define INCREMENT "_ZN3c104impl3cow17COWDeleterContext18increment_refcountEv"
/* The deleter of a storage's memory is among its first words, and its context follows it. */
#define WORDS 8

typedef void function(void *);

typedef struct turn {
    LIST_ENTRY(turn) link;
    void **storage;
    pthread_t thread;
    function *undo; /* set while the call may fail */
    void *context;
} turn;

/* By which the package checks that torch's calls come this way. */
WFS_EXPORTED _Atomic uint64_t wfs_first_writes;

/* Torch's own. A release has one of the first two. */
static function *real_materialize;
static function *real_materialize_of_2_11;
static function *real_check_read;
static function *deleter;
static function *increment;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the list */
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, turn) turns;

static void forget_turns(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&ended, NULL);
    LIST_INIT(&turns);
}

/* By another thread. A first write also reads. */
static bool is_taken(void **storage)
{
    for (const turn *other = LIST_FIRST(&turns); other; other = LIST_NEXT(other, link))
        if (other->storage == storage && !pthread_equal(other->thread, pthread_self()))
            return true;
    return false;
}

/* Other storages go on meanwhile, since a copy waits for its stream. */
static void begin_turn(turn *self)
{
    self->thread = pthread_self();
    pthread_mutex_lock(&lock);
    while (is_taken(self->storage))
        pthread_cond_wait(&ended, &lock);
    LIST_INSERT_HEAD(&turns, self, link);
    pthread_mutex_unlock(&lock);
}

static void end_turn(turn *self)
{
    if (self->undo)
        self->undo(self->context);
    pthread_mutex_lock(&lock);
    LIST_REMOVE(self, link);
    pthread_cond_broadcast(&ended);
    pthread_mutex_unlock(&lock);
}

/* NULL once the storage has memory of its own. */
static void *context_of(void **storage)
{
    for (int i = 0; deleter && i < WORDS; i++)
        if (storage[i] == deleter)
            return storage[i + 1];
    return NULL;
}

static void materialize_in_turn(void **storage, function *real, function *undo)
{
    __attribute__((cleanup(end_turn))) turn self = {.storage = storage};
    begin_turn(&self);
    self.context = context_of(storage);
    if (self.context) {
        wfs_first_writes++;
        self.undo = undo;
    }
    /* Until a storage has been understood, they may be those of an unknown torch. */
    if (self.context || !wfs_first_writes)
        real(storage);
    self.undo = NULL; /* NOLINT(clang-analyzer-core.StackAddressEscape): end_turn unlists it */
}

static void materialize(void **storage)
{
    materialize_in_turn(storage, real_materialize, NULL);
}

/* This one gives up the storage's reference to the shared memory before it allocates. */
static void materialize_of_2_11(void **storage)
{
    materialize_in_turn(storage, real_materialize_of_2_11, increment);
}

/* Later releases call this before a read, and it fails if another thread has written meanwhile. */
static void check_read(void **storage)
{
    __attribute__((cleanup(end_turn))) turn self = {.storage = storage};
    begin_turn(&self);
    if (context_of(storage) || !wfs_first_writes)
        real_check_read(storage);
} /* NOLINT(clang-analyzer-core.StackAddressEscape): end_turn unlists it */

/* For the libraries that are loaded later. */
WFS_EXPORTED void exported(void **storage) __asm__(MATERIALIZE)
    __attribute__((alias("materialize")));
WFS_EXPORTED void exported_of_2_11(void **storage) __asm__(MATERIALIZE_OF_2_11)
    __attribute__((alias("materialize_of_2_11")));
WFS_EXPORTED void exported_check(void **storage) __asm__(CHECK_READ)
    __attribute__((alias("check_read")));

static void stand_before(void *library, const char *name, void *ours, function **real)
{
    *real = dlsym(library, name);
    if (*real)
        wfs_redirect("", name, ours, NULL);
}

void wfs_install_turns(void)
{
    void *library = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        return;
    pthread_atfork(NULL, NULL, forget_turns);
    deleter = dlsym(library, DELETER);
    increment = dlsym(library, INCREMENT);
    stand_before(library, MATERIALIZE, materialize, &real_materialize);
    stand_before(library, MATERIALIZE_OF_2_11, materialize_of_2_11, &real_materialize_of_2_11);
    stand_before(library, CHECK_READ, check_read, &real_check_read);
}

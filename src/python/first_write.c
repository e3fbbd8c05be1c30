/* Stands before the function by which torch gives a storage that copies on write its own memory.
 *
 * A program may write to the parts of one tensor from several threads, and may try again after it
 * ran out of memory. That function allows neither, since it expects one call for each storage. So
 * threads take turns here, and a failed call is undone.
 *
 * This is loaded before torch, whose libraries then find it first. It is a library of its own
 * because torch's exceptions pass through it, which needs the compiler's runtime. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#define EXPORTED __attribute__((visibility("default")))

/* Of the namespace c10::impl::cow. */
#define MATERIALIZE "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"
#define MATERIALIZE_OF_2_11 "_ZN3c104impl3cow23materialize_cow_storageERNS_11StorageImplE"
#define DELETER "_ZN3c104impl3cow11cow_deleterEPv"
#define INCREMENT "_ZN3c104impl3cow17COWDeleterContext18increment_refcountEv"
/* The deleter of a storage's memory is among its first words, and its context follows it. */
#define WORDS 8

typedef void function(void *);

typedef struct symbol {
    const char *name;
    _Atomic(function *) found;
} symbol;

typedef struct turn {
    LIST_ENTRY(turn) link;
    void **storage;
    function *undo; /* set while the call may fail */
    void *context;
} turn;

/* By which the package checks that torch's calls come this way. */
EXPORTED _Atomic uint64_t wfs_first_writes;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the list */
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, turn) turns;

static void forget_turns(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&ended, NULL);
    LIST_INIT(&turns);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_turns);
}

static bool is_taken(void **storage)
{
    for (const turn *other = LIST_FIRST(&turns); other; other = LIST_NEXT(other, link))
        if (other->storage == storage)
            return true;
    return false;
}

/* Other storages go on meanwhile, since a copy waits for its stream. */
static void begin_turn(turn *self)
{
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

/* What the code at CALLER would have been linked to. Python loads torch's libraries privately. */
static function *find(symbol *wanted, const void *caller)
{
    if (wanted->found)
        return wanted->found;
    Dl_info info;
    void *library = dladdr(caller, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    function *found = library ? dlsym(library, wanted->name) : NULL;
    wanted->found = found ? found : dlsym(RTLD_NEXT, wanted->name);
    return wanted->found;
}

/* NULL once the storage has memory of its own. */
static void *context_of(void **storage, const void *caller)
{
    static symbol deleter = {DELETER};
    function *sought = find(&deleter, caller);
    for (int i = 0; sought && i < WORDS; i++)
        if (storage[i] == sought)
            return storage[i + 1];
    return NULL;
}

static void materialize_in_turn(void **storage, symbol *real, function *undo, const void *caller)
{
    __attribute__((cleanup(end_turn))) turn self = {.storage = storage};
    begin_turn(&self);
    self.context = context_of(storage, caller);
    if (self.context) {
        wfs_first_writes++;
        self.undo = undo;
    }
    /* Until a storage has been understood, they may be those of an unknown torch. */
    if (self.context || !wfs_first_writes)
        find(real, caller)(storage);
    self.undo = NULL; /* NOLINT(clang-analyzer-core.StackAddressEscape): end_turn unlists it */
}

EXPORTED void materialize(void **storage) __asm__(MATERIALIZE);
void materialize(void **storage)
{
    static symbol real = {MATERIALIZE};
    materialize_in_turn(storage, &real, NULL, __builtin_return_address(0));
}

/* This one gives up the storage's reference to the shared memory before it allocates. */
EXPORTED void materialize_of_2_11(void **storage) __asm__(MATERIALIZE_OF_2_11);
void materialize_of_2_11(void **storage)
{
    static symbol real = {MATERIALIZE_OF_2_11};
    static symbol increment = {INCREMENT};
    const void *caller = __builtin_return_address(0);
    materialize_in_turn(storage, &real, find(&increment, caller), caller);
}

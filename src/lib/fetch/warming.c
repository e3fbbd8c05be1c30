#include "lib/fetch/warming.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/vfs.h>

#include "base/clock.h"
#include "lib/mount.h"
#include "os/cgroup.h"
#include "os/mapping.h"
#include "os/no_fork.h"
#include "os/pages.h"
#include "os/parallel.h"
#include "os/prefetch_mark.h"

/* What a thread reads in order, through a descriptor of its own. A FUSE daemon starts a new
 * download for each. */
#define CHUNK (64 * WFS_MIB)
/* One request. A network file system needs several such in flight. */
#define STEP (4 * WFS_MIB)
#define THREADS 8
/* Chunks between two looks at the memory and at the program. */
#define ROUND 32
/* A whole page on every architecture, and the smallest page. */
#define GAP (64 * WFS_KIB)
#define LEAST_PAGE (4 * WFS_KIB)
/* The least lead over the program, and what stays behind it for the slower of its ranks. */
#define MAX_SLACK (2 * WFS_GIB)

/* Seconds. */
#define LOOK_PERIOD 0.05
#define PATIENCE 600.0 /* for a program that does not read */

#define NO_ROOM "the rest does not fit in the memory"

typedef struct file {
    const char *path;
    uint64_t size;
    int mark;   /* or negative */
    char *view; /* a mapping for mincore, never touched; NULL if the kernel would not tell */
    bool is_fuse;
} file;

typedef enum chunk_state {
    UNREAD,
    AHEAD,  /* read, but for its gap */
    PASSED, /* by the program */
} chunk_state;

typedef struct chunk {
    const file *file;
    uint64_t offset;
    uint64_t length;
    uint64_t missing; /* from the cache, at the start */
    chunk_state state;
    struct chunk *next_passed;
} chunk;

/* The threads of a round write only the atomics. */
typedef struct warming {
    wfs_prefetch_report *report;
    file *files;
    size_t file_count;
    chunk *chunks; /* those that were not wholly cached */
    size_t chunk_count;
    chunk *round[ROUND];
    bool follows; /* the program, by gaps */
    /* Bytes in the cache: for the program to read, passed by it, and those that stay. */
    uint64_t ahead;
    uint64_t behind;
    uint64_t kept;
    chunk *oldest_passed; /* that is not dropped yet */
    chunk *newest_passed;
    _Atomic uint64_t read;
    atomic_bool is_stopped;
} warming;

static void warming_clear(warming *self)
{
    for (const file *f = self->files; f < self->files + self->file_count; f++) {
        if (f->view)
            munmap(f->view, f->size);
        wfs_no_fork_close(f->mark);
    }
    free(self->files);
    free(self->chunks);
}

bool wfs_prefetch_stops(wfs_prefetch_report *report)
{
    if (report->progress && !report->is_stopped)
        report->is_stopped = report->progress(report->context, &report->state) != 0;
    return report->is_stopped;
}

static bool is_stopped(void *context)
{
    warming *self = context;
    self->report->state.read = self->read;
    self->is_stopped = wfs_prefetch_stops(self->report);
    return self->is_stopped;
}

/* A quarter is left for the program to grow into. What is cached already counts as available. */
static uint64_t find_room(void)
{
    return wfs_min(wfs_available_memory(), wfs_cgroup_available_memory()) / 4 * 3;
}

static int open_file(const file *f)
{
    return open(f->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
}

/* Private, since some FUSE file systems refuse the other kind. NULL on failure. */
static char *map(int fd, uint64_t offset, uint64_t length)
{
    char *bytes = mmap(NULL, length, PROT_READ, MAP_PRIVATE, fd, (off_t)offset);
    if (bytes == MAP_FAILED)
        return NULL;
    madvise(bytes, length, MADV_DONTFORK);
    return bytes;
}

/* In huge pages where the file system can, which a GPU's driver registers three times as fast. */
static bool fault_in(int fd, uint64_t offset, uint64_t length)
{
    char *bytes = map(fd, offset, length);
    if (!bytes)
        return false;
    if (length >= WFS_HUGE_PAGE)
        madvise(bytes, length, MADV_HUGEPAGE);
    bool is_done = madvise(bytes, length, MADV_POPULATE_READ) == 0;
    munmap(bytes, length);
    return is_done;
}

/* Many FUSE file systems empty a file's cache whenever it is opened, as the program will. */
static bool keeps_cache(const file *f, int fd)
{
    struct rusage before;
    struct rusage after;
    if (!fault_in(fd, 0, 1))
        return false;
    WFS_AUTOCLOSE int again = open_file(f);
    return getrusage(RUSAGE_THREAD, &before) == 0 && fault_in(again, 0, 1) &&
           getrusage(RUSAGE_THREAD, &after) == 0 && after.ru_majflt == before.ru_majflt;
}

/* Of at most a chunk. */
static uint64_t count_cached(const file *f, uint64_t offset, uint64_t length)
{
    unsigned char states[CHUNK / LEAST_PAGE];
    if (!f->view || mincore(f->view + offset, length, states) < 0)
        return 0;
    uint64_t page = wfs_mapping_size(1);
    uint64_t cached = 0;
    for (uint64_t i = 0; i * page < length; i++)
        if (states[i] & 1)
            cached += wfs_min(page, length - i * page);
    return cached;
}

static int add_chunks(warming *self, const file *f, wfs_error *error)
{
    wfs_prefetch_state *state = &self->report->state;
    for (uint64_t offset = 0; offset < f->size; offset += CHUNK) {
        uint64_t length = wfs_min(CHUNK, f->size - offset);
        uint64_t cached = count_cached(f, offset, length);
        state->cached += cached;
        if (cached == length)
            self->kept += length;
        else if (!WFS_APPEND(self->chunks, self->chunk_count,
                             (chunk){f, offset, length, length - cached}))
            return wfs_fail_memory(error);
    }
    return 0;
}

static int add_file(warming *self, const wfs_chosen_file *chosen, wfs_error *error)
{
    wfs_prefetch_state *state = &self->report->state;
    file *f = &self->files[self->file_count++];
    *f = (file){chosen->path, chosen->stamp.size, .mark = -1};
    state->size += f->size;
    WFS_AUTOCLOSE int fd = open_file(f);
    struct statfs system;
    if (fd < 0 || fstatfs(fd, &system) < 0)
        return wfs_fail(error, errno, "%s: %m", f->path);
    f->is_fuse = system.f_type == WFS_FUSE_MAGIC;
    if (f->is_fuse && f->size && !keeps_cache(f, fd)) {
        state->obstacle = "its file system forgets what was read whenever a file is opened";
        return 0;
    }
    f->mark = wfs_prefetch_mark(fd);
    if (f->mark == -EADDRINUSE) {
        state->obstacle = "it is being read ahead already";
        return 0;
    }
    if (wfs_is_cache_visible(fd, f->size))
        f->view = map(fd, 0, f->size);
    return add_chunks(self, f, error);
}

/* Not at the end, where a program finds a zip's directory before it reads anything else. */
static uint64_t gap_of(const chunk *c)
{
    return c->offset + c->length / 4 * 3 / GAP * GAP;
}

/* Only a plain read stops short of a gap, and is in the order that a FUSE daemon wants. */
static int read_span(warming *self, const file *f, int fd, uint64_t at, uint64_t end, void *buffer)
{
    for (uint64_t length; at < end && !self->is_stopped; at += length) {
        length = wfs_min(STEP, end - at);
        if (!self->follows && !f->is_fuse && fault_in(fd, at, length))
            continue;
        if (TEMP_FAILURE_RETRY(pread(fd, buffer, length, (off_t)at)) < 0)
            return -1;
    }
    return 0;
}

static int read_chunk(void *context, uint64_t number, void *buffer, wfs_error *error)
{
    warming *self = context;
    const chunk *c = self->round[number];
    uint64_t end = c->offset + c->length;
    uint64_t gap = self->follows ? gap_of(c) : end;
    WFS_AUTOCLOSE int fd = open_file(c->file);
    if (self->follows)
        posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    if (fd < 0 || read_span(self, c->file, fd, c->offset, gap, buffer) < 0 ||
        read_span(self, c->file, fd, gap + GAP, end, buffer) < 0)
        return wfs_fail(error, errno, "%s: %m", c->file->path);
    if (!self->is_stopped)
        self->read += c->missing;
    return 0;
}

static void note_passed(warming *self, chunk *c)
{
    if (c->state == AHEAD)
        self->ahead -= c->length;
    self->behind += c->length;
    c->state = PASSED;
    if (self->oldest_passed)
        self->newest_passed->next_passed = c;
    else
        self->oldest_passed = c;
    self->newest_passed = c;
}

/* What the program still maps is not dropped. */
static void drop(const chunk *c)
{
    WFS_AUTOCLOSE int fd = open_file(c->file);
    posix_fadvise(fd, (off_t)c->offset, (off_t)c->length, POSIX_FADV_DONTNEED);
}

static void drop_oldest(warming *self)
{
    const chunk *c = self->oldest_passed;
    drop(c);
    self->kept += count_cached(c->file, c->offset, c->length);
    self->behind -= c->length;
    self->oldest_passed = c->next_passed;
}

/* Returns how many bytes may be ahead of the program. */
static uint64_t find_lead(warming *self)
{
    uint64_t room = find_room();
    if (!self->follows)
        return wfs_sub_sat(room, self->kept);
    uint64_t slack = wfs_min(room / 4, MAX_SLACK);
    for (chunk *c = self->chunks; c < self->chunks + self->chunk_count; c++)
        if (c->state != PASSED && count_cached(c->file, gap_of(c), 1))
            note_passed(self, c);
    while (self->behind > slack)
        drop_oldest(self);
    return wfs_max(wfs_sub_sat(room, self->kept + self->behind), slack);
}

/* For a program that has grown, the kernel would evict the chunk that it needs first, and then each
 * next one to make room for that. So the farthest go instead, and NEXT moves back to them. */
static void shorten_lead(warming *self, uint64_t lead, size_t *next)
{
    while (self->ahead > lead + CHUNK) {
        chunk *c = &self->chunks[--*next];
        if (c->state != AHEAD)
            continue;
        drop(c);
        c->state = UNREAD;
        self->ahead -= c->length;
        self->read -= c->missing;
    }
}

/* Fills the round from the chunk NEXT on, and moves that past them. Returns their number. */
static size_t deal_round(warming *self, size_t *next)
{
    uint64_t lead = find_lead(self);
    size_t most = ROUND;
    if (self->follows) {
        shorten_lead(self, lead, next);
        /* The less memory there is, the sooner the program's growth has to be seen. */
        most = wfs_min(lead / 4 / CHUNK + 1, ROUND);
    }
    size_t count = 0;
    for (; *next < self->chunk_count && count < most; ++*next) {
        chunk *c = &self->chunks[*next];
        if (c->state == PASSED)
            continue;
        if (self->ahead + c->length > lead)
            break;
        c->state = AHEAD;
        self->ahead += c->length;
        self->round[count++] = c;
    }
    return count;
}

static int read_rounds(warming *self, wfs_error *error)
{
    wfs_loop loop = {.step = read_chunk,
                     .context = self,
                     .threads = THREADS,
                     .scratch_size = STEP,
                     .watch = is_stopped,
                     .period = LOOK_PERIOD};
    double read_at = wfs_now();
    for (size_t next = 0; next < self->chunk_count && !is_stopped(self);) {
        loop.count = deal_round(self, &next);
        if (loop.count) {
            WFS_TRY(wfs_loop_run(&loop, NULL, error));
            read_at = wfs_now();
        } else if (self->follows && wfs_now() - read_at < PATIENCE) {
            wfs_sleep(LOOK_PERIOD);
        } else {
            self->report->state.obstacle = NO_ROOM;
            break;
        }
    }
    return 0;
}

/* Whether the files need following, and the kernel allows it. */
static bool should_follow(const warming *self)
{
    uint64_t size = self->kept;
    for (const chunk *c = self->chunks; c < self->chunks + self->chunk_count; c++) {
        if (!c->file->view)
            return false;
        size += c->length;
    }
    return size > find_room();
}

int wfs_warm_files(const wfs_chosen_file *files, size_t count, wfs_prefetch_report *report,
                   wfs_error *error)
{
    WFS_AUTO(warming) self = {report, calloc(count + 1, sizeof(file))};
    if (!self.files)
        return wfs_fail_memory(error);
    /* A file that cannot be opened does not keep the others from being read. */
    int failure = 0;
    for (size_t i = 0; i < count; i++) {
        int result = add_file(&self, &files[i], failure ? NULL : error);
        if (!failure)
            failure = result;
    }
    self.follows = should_follow(&self);
    if (self.follows)
        report->state.obstacle =
            "it is larger than the memory, and was read as the program went on";
    int result = read_rounds(&self, failure ? NULL : error);
    report->state.read = self.read;
    return failure ? failure : result;
}

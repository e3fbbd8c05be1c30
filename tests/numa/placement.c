/* Reports where threads ran and where pages lie, for the checks in `guest` to compare.
 *
 *   group OPTIONS         each of four group threads: its CPU mask, and where its pages went
 *   copy OPTIONS PATH    wfs_copy_to_host in this process
 *   attach DEVICE PATH   wfs_attach; the threads are those of the daemon and its workers
 *
 * With HOME_MASK set, the settings are read on those processors, and the work runs on all. */
#include <err.h>
#include <glob.h>
#include <numaif.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <weightfs/weightfs.h>

#include "base/cleanup.h"
#include "layout/settings.h"
#include "os/threads.h"

#define PROCESSORS 4
#define ALL ((1u << PROCESSORS) - 1)
#define TEAM 4
#define PAGE 4096
#define TOUCHED (64 * PAGE)

static unsigned mask_of(pid_t thread)
{
    cpu_set_t set;
    unsigned mask = 0;
    if (sched_getaffinity(thread, sizeof(set), &set) == 0)
        for (unsigned cpu = 0; cpu < PROCESSORS; cpu++)
            mask |= (unsigned)CPU_ISSET(cpu, &set) << cpu;
    return mask;
}

static void run_on(unsigned mask)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    for (unsigned cpu = 0; cpu < PROCESSORS; cpu++)
        if (mask >> cpu & 1)
            CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof(set), &set) < 0)
        err(1, "sched_setaffinity");
}

static const char *pages_of(const char *bytes, size_t length)
{
    size_t counts[2] = {0};
    bool alternate = true;
    int previous = -1;
    for (size_t at = 0; at < length; at += PAGE) {
        int node;
        if (get_mempolicy(&node, NULL, 0, (void *)(bytes + at), MPOL_F_NODE | MPOL_F_ADDR) < 0)
            err(1, "get_mempolicy");
        counts[node != 0]++;
        alternate &= node != previous;
        previous = node;
    }
    return alternate ? "interleaved" : !counts[1] ? "node0" : !counts[0] ? "node1" : "both";
}

static char *fresh_pages(size_t length)
{
    char *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        err(1, "mmap");
    return bytes;
}

static void report_member(void *context)
{
    char *bytes = memset(fresh_pages(TOUCHED), 1, TOUCHED);
    int policy = -1;
    get_mempolicy(&policy, NULL, 0, NULL, 0);
    /* A thread that may run anywhere, with no policy, has no place that can be foretold. */
    bool untouched = mask_of(0) == ALL && policy == MPOL_DEFAULT;
    printf("%x:%s\n", mask_of(0), untouched ? "anywhere" : pages_of(bytes, TOUCHED));
}

/* Watches the threads of one program, and notes each mask that it sees. */
typedef struct sampler {
    const char *program;
    pthread_t thread;
    atomic_bool stop;
    bool seen[ALL + 1];
} sampler;

static void *sample(void *context)
{
    sampler *s = context;
    for (glob_t found; !s->stop && glob("/proc/[0-9]*/task/*/exe", 0, NULL, &found) == 0;) {
        for (size_t i = 0; i < found.gl_pathc; i++) {
            char exe[256] = "";
            const char *path = found.gl_pathv[i];
            if (readlink(path, exe, sizeof(exe) - 1) > 0 && strcmp(basename(exe), s->program) == 0)
                s->seen[mask_of((pid_t)strtol(strstr(path, "task/") + 5, NULL, 10))] = true;
        }
        globfree(&found);
    }
    return NULL;
}

static void start_sampling(sampler *s)
{
    if (pthread_create(&s->thread, NULL, sample, s) != 0)
        errx(1, "cannot start a thread");
}

static void print_masks(sampler *s)
{
    s->stop = true;
    pthread_join(s->thread, NULL);
    for (unsigned mask = 1; mask <= ALL; mask++)
        if (s->seen[mask])
            printf("%x\n", mask);
}

static int group(const char *options, unsigned afterwards, wfs_error *error)
{
    wfs_settings settings;
    WFS_TRY(wfs_settings_init(&settings, error));
    WFS_TRY(wfs_settings_apply_list(&settings, options, error));
    run_on(afterwards);
    WFS_AUTO(wfs_thread_group) members = {0};
    return wfs_thread_group_start(&members, TEAM, &settings.numa, report_member, NULL, error);
}

static int copy(const char *options, const char *path, unsigned afterwards, wfs_error *error)
{
    wfs_engine *engine = wfs_engine_new(options, error);
    wfs_checkpoint *checkpoint = engine ? wfs_checkpoint_open(engine, path, error) : NULL;
    if (!checkpoint)
        return -error->code;
    run_on(afterwards);
    uint64_t size = wfs_checkpoint_layout_size(checkpoint);
    wfs_piece whole = {WFS_LAYOUT, 0, size, fresh_pages(size)};
    sampler threads = {"placement"};
    start_sampling(&threads);
    int result = wfs_copy_to_host(checkpoint, &whole, 1, NULL, NULL, error);
    print_masks(&threads);
    puts(pages_of(whole.to, size));
    return result;
}

static int attach(const char *device, const char *path, wfs_error *error)
{
    wfs_checkpoint *checkpoint = wfs_checkpoint_open(NULL, path, error);
    if (!checkpoint)
        return -error->code;
    sampler threads = {"weightfs"};
    start_sampling(&threads);
    wfs_lease *lease = wfs_attach(checkpoint, device, 0, NULL, NULL, error);
    print_masks(&threads);
    if (lease && strcmp(device, "cpu") == 0)
        puts(pages_of(wfs_lease_data(lease), wfs_checkpoint_layout_size(checkpoint)));
    return lease ? 0 : -error->code;
}

int main(int argc, char **argv)
{
    wfs_error error;
    unsigned inherited = mask_of(0);
    const char *home = getenv("HOME_MASK");
    if (home)
        run_on((unsigned)strtoul(home, NULL, 16));
    int result;
    if (argc == 3 && strcmp(argv[1], "team") == 0)
        result = group(argv[2], inherited, &error);
    else if (argc == 4 && strcmp(argv[1], "copy") == 0)
        result = copy(argv[2], argv[3], inherited, &error);
    else if (argc == 4 && strcmp(argv[1], "attach") == 0)
        result = attach(argv[2], argv[3], &error);
    else
        errx(2, "usage: team OPTIONS | copy OPTIONS PATH | attach DEVICE PATH");
    if (result < 0)
        errx(1, "%s", error.message);
    return 0;
}

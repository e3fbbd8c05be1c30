#include "os/process.h"

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/clock.h"

/* Fields, numbered as in proc(5), and the flag of a process that has forked and not called exec. */
#define STAT_STATE 3
#define STAT_PARENT 4
#define STAT_FLAGS 9
#define STAT_THREADS 20
#define STAT_START 22
#define ONLY_FORKED 0x40

/* Fills in the fields after the name. The state is its letter. */
static bool read_status(int fd, uint64_t fields[STAT_START + 1])
{
    char text[1024];
    ssize_t got = pread(fd, text, sizeof(text) - 1, 0);
    text[got < 0 ? 0 : got] = '\0';
    char *at = strrchr(text, ')');
    for (int i = STAT_STATE; at && i <= STAT_START; i++)
        if ((at = strchr(at + 1, ' ')))
            fields[i] = i == STAT_STATE ? (uint64_t)at[1] : strtoull(at, NULL, 10);
    return at != NULL;
}

/* A forked child has its parent's mappings. */
double wfs_process_began(void)
{
    uint64_t fields[STAT_START + 1];
    for (char path[40] = "/proc/self/stat";;) {
        WFS_AUTOCLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (fd < 0 || !read_status(fd, fields))
            return 0;
        if (!(fields[STAT_FLAGS] & ONLY_FORKED))
            return wfs_clock(CLOCK_REALTIME) - wfs_clock(CLOCK_BOOTTIME) +
                   (double)fields[STAT_START] / (double)sysconf(_SC_CLK_TCK);
        snprintf(path, sizeof(path), "/proc/%ju/stat", (uintmax_t)fields[STAT_PARENT]);
    }
}

/* The state is the first thread's, which the others may outlive. */
bool wfs_process_has_ended(int fd)
{
    uint64_t fields[STAT_START + 1];
    return !read_status(fd, fields) || (fields[STAT_STATE] == 'Z' && fields[STAT_THREADS] == 1);
}

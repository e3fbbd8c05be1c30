/* Injected errors and delays, and the record of violations.
 *
 * A file in the control directory that is named after an exported symbol, or `transfer` for queued
 * work as it runs, holds five numbers: ERROR SKIP TIMES DELAY HITS. After SKIP calls, the next
 * TIMES (-1: all) each add one to HITS, wait DELAY milliseconds (-1: until the file is removed) and
 * return ERROR. The numbers are kept in the file, so they count across processes. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>

#include "fake.h"

enum {
    ERROR,
    SKIP,
    TIMES,
    DELAY,
    HITS,
    FIELDS
};

static bool control_path(char path[PATH_MAX], const char *name)
{
    const char *directory = getenv("WFS_FAKE_CONTROL");
    return directory && snprintf(path, PATH_MAX, "%s/%s", directory, name) < PATH_MAX;
}

/* Counts this call against the rule at PATH, and says whether the rule applies to it. */
static bool take_turn(const char *path, long rule[FIELDS])
{
    char text[128] = "";
    WFS_AUTOCLOSE int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || flock(fd, LOCK_EX) < 0 || read(fd, text, sizeof(text) - 1) <= 0)
        return false;
    char *at = text;
    for (int i = 0; i < FIELDS; i++)
        rule[i] = strtol(at, &at, 10);
    bool applies = rule[SKIP] == 0 && rule[TIMES] != 0;
    rule[SKIP] -= rule[SKIP] > 0;
    rule[TIMES] -= applies && rule[TIMES] > 0;
    rule[HITS] += applies;
    int length = snprintf(text, sizeof(text), "%11ld %11ld %11ld %11ld %11ld\n", rule[ERROR],
                          rule[SKIP], rule[TIMES], rule[DELAY], rule[HITS]);
    return pwrite(fd, text, (size_t)length, 0) == length && applies;
}

static bool is_sticky(CUresult error)
{
    return error == CUDA_ERROR_ILLEGAL_ADDRESS || error == CUDA_ERROR_LAUNCH_FAILED ||
           error == CUDA_ERROR_ECC_UNCORRECTABLE;
}

CUresult inject(const char *point)
{
    char path[PATH_MAX];
    long rule[FIELDS];
    if (!control_path(path, point) || !take_turn(path, rule))
        return CUDA_SUCCESS;
    if (rule[DELAY] > 0)
        usleep((useconds_t)rule[DELAY] * 1000);
    while (rule[DELAY] < 0 && access(path, F_OK) == 0)
        usleep(1000);
    CUresult error = (CUresult)rule[ERROR];
    bool is_pinning = strcmp(point, "cuMemHostRegister_v2") == 0;
    if (error && is_pinning)
        driver.has_refused_pinning = true;
    /* A real link would have gone on meanwhile. */
    if (rule[DELAY] && is_pinning) {
        WFS_LOCK(&driver.lock);
        work_finish();
    }
    if (is_sticky(error))
        driver.sticky = error;
    return error;
}

CUresult violation(const char *function, const char *what)
{
    char path[PATH_MAX];
    fprintf(stderr, "fake libcuda: %s: %s\n", function, what);
    if (control_path(path, "violations")) {
        WFS_AUTOCLOSE int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
        if (fd >= 0)
            dprintf(fd, "%s: %s\n", function, what);
    }
    return CUDA_ERROR_INVALID_VALUE;
}

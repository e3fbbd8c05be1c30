/* Opens the URL that it is given as a store, and does what each line of its input says. It answers
 * the opening and each line with one line: "ok ..." or "error ERRNO MESSAGE". */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <zlib.h>

#include "base/clock.h"
#include "base/size.h"
#include "source/interrupt.h"
#include "source/stores/remote_store.h"

static wfs_store *store;
static char real[PATH_MAX];
static wfs_source *source; /* held */
static double interrupt_at;

static bool is_due(void *unused)
{
    return interrupt_at && wfs_now() > interrupt_at;
}

static void close_source(void)
{
    if (source)
        wfs_source_release(source);
    wfs_source_unref(WFS_STEAL(source));
}

/* NAME is below the URL, or empty for the URL itself. */
static int open_source(const char *name, wfs_text *answer, wfs_error *error)
{
    close_source();
    WFS_AUTOFREE char *path = wfs_format("%s%s%s", real, *name ? "/" : "", name);
    if (!path)
        return wfs_fail_memory(error);
    WFS_AUTOPTR(wfs_source) found = wfs_store_find(store, path, error);
    if (!found)
        return -error->code;
    WFS_TRY(wfs_source_hold(found, error));
    source = WFS_STEAL(found);
    wfs_text_printf(answer, "%" PRIu64 " %s", wfs_source_size(source),
                    wfs_source_descriptor(source) >= 0 ? "whole" : "remote");
    return 0;
}

static int list(wfs_text *answer, wfs_error *error)
{
    char resolved[PATH_MAX];
    WFS_AUTO(wfs_text) names = {0};
    WFS_TRY(wfs_store_resolve(store, real, resolved, error));
    WFS_TRY(wfs_store_list(store, resolved, &names, error));
    for (size_t at = 0; at < names.length; at += strlen(names.data + at) + 1) {
        wfs_file_status entry = wfs_store_look(store, resolved, names.data + at, NULL, NULL);
        wfs_text_printf(answer, "%s%s\t", names.data + at, S_ISDIR(entry.mode) ? "/" : "");
    }
    return 0;
}

/* Answers with the CRC-32 of the bytes, which it reads a MiB at a time. */
static int read_range(uint64_t offset, uint64_t length, wfs_text *answer, wfs_error *error)
{
    static unsigned char buffer[WFS_MIB];
    uLong sum = 0;
    for (uint64_t done = 0; done < length; done += sizeof(buffer)) {
        size_t step = wfs_min(sizeof(buffer), length - done);
        WFS_TRY(wfs_source_read(source, offset + done, buffer, step, error));
        sum = crc32(sum, buffer, (uInt)step);
    }
    wfs_text_printf(answer, "%lu", sum);
    return 0;
}

static void report(int result, const wfs_text *answer, const wfs_error *error)
{
    if (result < 0)
        printf("error %d %s\n", -result, error->message);
    else
        printf("ok %s\n", answer->length ? answer->data : "");
    fflush(stdout);
}

/* The child carries on with the commands, until "exit". */
static int fork_and_wait(wfs_text *answer, wfs_error *error)
{
    pid_t child = fork();
    int status = 0;
    if (child < 0 || (child > 0 && waitpid(child, &status, 0) < 0))
        return wfs_fail(error, errno, "fork: %m");
    wfs_text_printf(answer, "%d", status);
    return 0;
}

static int obey(char *line, wfs_text *answer, wfs_error *error)
{
    char *rest = line;
    const char *command = strsep(&rest, " ");
    if (!rest)
        rest = "";
    char *second;
    uint64_t first = strtoull(rest, &second, 10);
    uint64_t length = strtoull(second, NULL, 10);
    if (strcmp(command, "open") == 0)
        return open_source(rest, answer, error);
    if (strcmp(command, "list") == 0)
        return list(answer, error);
    if (!source)
        return wfs_fail(error, EBADF, "no file is open");
    if (strcmp(command, "read") == 0)
        return read_range(first, length, answer, error);
    if (strcmp(command, "check") == 0)
        return wfs_source_check_path(source, error);
    if (strcmp(command, "fetch") == 0)
        return wfs_source_fetch(source, error);
    if (strcmp(command, "fork") == 0)
        return fork_and_wait(answer, error);
    if (strcmp(command, "exit") == 0)
        _exit(0);
    if (strcmp(command, "announce") == 0)
        wfs_source_announce(source, first, length);
    else if (strcmp(command, "interrupt") == 0)
        interrupt_at = first ? wfs_now() + (double)first / 1000 : 0;
    else
        return wfs_fail(error, EINVAL, "no such command: %s", command);
    return 0;
}

int main(int count, char **arguments)
{
    WFS_INTERRUPTIBLE(is_due, NULL);
    wfs_error error;
    if (count != 2 || !wfs_is_url(arguments[1]))
        return 2;
    int result = wfs_remote_store_open(arguments[1], &store, real, &error);
    report(result, &(wfs_text){.data = real, .length = strlen(real)}, &error);
    char line[PATH_MAX];
    while (result == 0 && fgets(line, sizeof(line), stdin)) {
        WFS_AUTO(wfs_text) answer = {0};
        line[strcspn(line, "\n")] = '\0';
        report(obey(line, &answer, &error), &answer, &error);
    }
    close_source();
    wfs_store_unref(store);
    return 0;
}

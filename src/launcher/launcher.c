/* What the wheel puts into bin/: it becomes the program of its name inside the Python package.
 *
 * The programs lie beside the library, and no fixed path leads from bin/ to the packages of every
 * Python. A launcher in Python or in sh would change the environment and the signals that
 * `weightfsctl run` hands on. */
#include <errno.h>
#include <error.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A shell's status. */
#define NOT_FOUND 127
/* Several Pythons may share a prefix, each with another release. */
#define THIS_RELEASE "weightfs-" WFS_VERSION ".dist-info"

/* From the launcher's own directory. */
static const char *const places[] = {
    "/../" THIS_RELEASE,                         /* --target */
    "/../lib*/python*/*-packages/" THIS_RELEASE, /* a virtual environment, --user, the system */
    "/../../" THIS_RELEASE,                      /* an unpacked wheel, to which uv may link */
};

/* Returns only if PLACE, from DIRECTORY, has no such program. */
static void become(const char *directory, const char *place, char **arguments)
{
    char pattern[3 * PATH_MAX];
    char *end = pattern;
    for (const char *next = directory; *next; next++) {
        if (strchr("*?[\\", *next))
            *end++ = '\\';
        *end++ = *next;
    }
    memcpy(end, place, strlen(place) + 1);
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0)
        return;
    char program[PATH_MAX];
    snprintf(program, sizeof(program), "%s/weightfs/libexec/" WFS_PROGRAM,
             dirname(found.gl_pathv[0]));
    execv(program, arguments);
    error(NOT_FOUND, errno, "%s", program);
}

int main(int argc, char **argv)
{
    char self[PATH_MAX];
    if (!realpath("/proc/self/exe", self))
        error(NOT_FOUND, errno, "/proc/self/exe");
    const char *directory = dirname(self);
    for (size_t i = 0; i < sizeof(places) / sizeof(*places); i++)
        become(directory, places[i], argv);
    error(0, 0, "%s: its Python package is not installed around it; install weightfs again",
          directory);
    return NOT_FOUND;
}

#include "service/server/ulimits.h"

#include <errno.h>
#include <signal.h>
#include <sys/resource.h>

#include "base/size.h"

static const struct {
    int resource;
    int code; /* with which it fails a request */
    const char *option;
} limits[] = {
    {RLIMIT_NOFILE, EMFILE, "-n"}, {RLIMIT_FSIZE, EFBIG, "-f"},  {RLIMIT_AS, ENOMEM, "-v"},
    {RLIMIT_DATA, ENOMEM, "-d"},   {RLIMIT_NPROC, EAGAIN, "-u"}, {RLIMIT_MEMLOCK, 0, "-l"},
    {RLIMIT_CPU, 0, "-t"},
};

/* Only a privileged process can go back up to the hard limits of init. */
void wfs_ulimits_raise(void)
{
    /* A copy on "cpu" is a file, and one that is too large must not end the others. */
    signal(SIGXFSZ, SIG_IGN);
    for (size_t i = 0; i < WFS_COUNT(limits); i++) {
        int resource = limits[i].resource;
        struct rlimit own;
        struct rlimit usual;
        if (getrlimit(resource, &own) < 0)
            continue;
        setrlimit(resource, &(struct rlimit){own.rlim_max, own.rlim_max});
        if (prlimit(1, resource, NULL, &usual) == 0 && usual.rlim_max > own.rlim_max)
            setrlimit(resource, &(struct rlimit){usual.rlim_max, usual.rlim_max});
    }
}

const char *wfs_ulimit_to_blame(int code, pid_t client)
{
    for (size_t i = 0; i < WFS_COUNT(limits); i++) {
        struct rlimit own;
        struct rlimit theirs;
        if (limits[i].code == code && getrlimit(limits[i].resource, &own) == 0 &&
            prlimit(client, limits[i].resource, NULL, &theirs) == 0 &&
            theirs.rlim_max > own.rlim_max)
            return limits[i].option;
    }
    return NULL;
}

/* Another preloaded library, which adds 100 to getpriority. It finds the real one with RTLD_NEXT,
 * and would find itself if dlsym took somebody else for its caller. */
#include <dlfcn.h>
#include <sys/resource.h>

int getpriority(__priority_which_t which, id_t who)
{
    __typeof__(getpriority) *next = dlsym(RTLD_NEXT, "getpriority");
    return next == getpriority ? -1 : 100 + next(which, who);
}

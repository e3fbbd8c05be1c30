#include "fs/tree/top.h"

#include <string.h>

#include "base/clock.h"
#include "os/background_call.h"

int wfs_top_resolve(const wfs_top *top, char real[PATH_MAX], wfs_error *error)
{
    if (top->store) {
        memcpy(real, top->path, PATH_MAX);
        return 0;
    }
    errno = wfs_dirent_look("/", top->path, &(wfs_scope){.fence = top->fence}, real).error;
    return errno ? wfs_fail(error, errno, "%s: %m", top->path) : 0;
}

static void look(void *item)
{
    wfs_top *top = item;
    wfs_top_state now = {.self.error = ENOENT, .space.f_frsize = 4096};
    if (wfs_top_resolve(top, now.real, NULL) == 0) {
        wfs_scope scope = {
            .store = top->store, .fence = top->fence, .shared = top->is_shared ? now.real : NULL};
        now.self = wfs_dirent_look(now.real, ".", &scope, NULL);
        if (!top->store)
            statvfs(now.real, &now.space);
    } else {
        memcpy(now.real, top->path, sizeof(now.real));
    }
    WFS_LOCK(&top->lock);
    top->last = now;
    top->looks--;
    top->answered_at = wfs_now();
}

/* False if an earlier look is overdue. */
static bool may_look(wfs_top *top)
{
    WFS_LOCK(&top->lock);
    if (!top->looks)
        top->answered_at = wfs_now();
    if (wfs_now() - top->answered_at >= WFS_PATIENCE)
        return false;
    top->looks++;
    return true;
}

wfs_top_state wfs_top_look(wfs_top *top)
{
    if (may_look(top))
        wfs_background_calls_run((void *[]){top}, 1, look, WFS_PATIENCE);
    WFS_LOCK(&top->lock);
    return top->last;
}

#include "service/client/delegation.h"

#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>

#include "base/path.h"
#include "base/size.h"

#define SIZE sizeof(wfs_counters)
/* With fewer, a service that has no descriptor left is busy, rather than too small. */
#define MANY_FILES 64

static int share_counters(wfs_delegation *delegation, wfs_error *error)
{
    WFS_AUTOCLOSE int fd = memfd_create("weightfs-counters", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* This kind of lock is the process's, so it does not travel with the descriptor. */
    if (fd < 0 || ftruncate(fd, SIZE) < 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) < 0 ||
        fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) < 0)
        return wfs_fail(error, errno, "cannot make shared memory: %m");
    void *counters = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, fd, 0);
    if (counters == MAP_FAILED)
        return wfs_fail(error, errno, "cannot map shared memory: %m");
    delegation->counters = counters;
    delegation->counters_fd = wfs_steal_fd(&fd);
    return 0;
}

int wfs_delegation_open(wfs_delegation *delegation, const char *mountpoint, wfs_error *error)
{
    uint64_t number;
    if (getrandom(&number, sizeof(number), 0) < 0)
        return wfs_fail(error, errno, "cannot get a random number: %m");
    delegation->volume = number << 2 | 2;
    assert(wfs_is_mount_volume(delegation->volume));
    delegation->prefix = wfs_path_join(mountpoint, "tensors");
    if (!delegation->prefix)
        return wfs_fail_memory(error);
    WFS_TRY(share_counters(delegation, error));
    delegation->is_active = true;
    return 0;
}

void wfs_delegation_clear(wfs_delegation *delegation)
{
    free(delegation->prefix);
    if (!delegation->counters)
        return;
    munmap(delegation->counters, SIZE);
    close(delegation->counters_fd);
}

int wfs_delegation_ask(wfs_delegation *delegation, wfs_question question, wfs_answer *answer,
                       wfs_error *error)
{
    if (!delegation->is_active)
        return WFS_NOT_DELEGATED;
    const char *name = question.request->name;
    wfs_service_request request = *question.request;
    request.flags |= WFS_ASK_AS_MOUNT;
    request.volume = delegation->volume;
    if (snprintf(request.name, sizeof(request.name), "%s%s%s", delegation->prefix, *name ? "/" : "",
                 name) >= (int)sizeof(request.name))
        return wfs_fail(error, ENAMETOOLONG, "%s: the path is too long", name);
    question.request = &request;
    question.counters_fd = delegation->counters_fd;

    int result = wfs_service_ask(&question, answer, error);
    /* A service needs all of a checkpoint's files open at once, and the mount only one. */
    bool has_too_many_files =
        result == -EMFILE && question.layout && question.layout->source_count > MANY_FILES;
    if (answer->is_unavailable || has_too_many_files) {
        if (wfs_asks_for_copy(&request) && atomic_exchange(&delegation->is_active, false))
            wfs_log("%s; so this mount keeps its resident copies itself", error->message);
        return WFS_NOT_DELEGATED;
    }
    WFS_TRY(result);
    return answer->socket < 0 ? WFS_NOT_DELEGATED : WFS_DELEGATED;
}

int wfs_delegation_look(wfs_delegation *delegation, const wfs_progress_hook *progress,
                        wfs_delegated_status *status)
{
    wfs_error *error = &status->problem;
    wfs_service_request request = {.ask = WFS_ASK_STATUS};
    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    int result =
        wfs_delegation_ask(delegation, (wfs_question){&request, NULL, progress}, &answer, error);
    memcpy(status->address, answer.address, sizeof(status->address));
    if (delegation->counters)
        wfs_counters_add(&status->counters, delegation->counters);
    WFS_TRY(result);
    *error = (wfs_error){0};
    if (result == WFS_NOT_DELEGATED)
        return 0;
    WFS_AUTO(wfs_text) sent = {0};
    WFS_TRY(wfs_answer_read(&answer, &sent, error));
    wfs_service_state state = {0};
    if (sent.length > sizeof(state))
        memcpy(&state, sent.data, sizeof(state));
    if (!state.device_count || state.device_count > WFS_COUNT(state.devices))
        return wfs_fail(error, EPROTO, "%s: the service's status cannot be read", answer.address);
    wfs_text_add(&status->copies, sent.data + sizeof(state), sent.length - sizeof(state));
    if (status->copies.failed)
        return wfs_fail_memory(error);
    status->state = state;
    return 0;
}

void wfs_delegated_status_clear(wfs_delegated_status *status)
{
    wfs_text_clear(&status->copies);
}

#include "ctl/run/gpu_ahead.h"

#include "backend/cuda/gpu.h"
#include "base/size.h"
#include "lib/attach.h"
#include "os/threads.h"

typedef struct wfs_ahead_load {
    struct wfs_ahead_load *next;
    wfs_gpu_ahead *owner;
    wfs_checkpoint *checkpoint;
    wfs_service_request request;
    pthread_t thread;
    _Atomic uint64_t loaded;
} wfs_ahead_load;

static void note_obstacle(wfs_gpu_ahead *self, const wfs_error *error)
{
    WFS_LOCK(&self->lock);
    if (!self->obstacle.code)
        self->obstacle = *error;
}

static int note_progress(void *context, uint64_t done, uint64_t total)
{
    ((wfs_ahead_load *)context)->loaded = done;
    return 0;
}

static void *ask(void *context)
{
    wfs_ahead_load *load = context;
    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    wfs_error error;
    if (wfs_ask_for_copy(load->checkpoint, &load->request,
                         &(wfs_progress_hook){note_progress, load}, &answer, &error) < 0)
        note_obstacle(load->owner, &error);
    return NULL;
}

static int find_only_gpu(wfs_device *device, wfs_error *error)
{
    if (wfs_gpu_identify(1, device, error) == 0)
        return wfs_fail(error, EINVAL, "there are several; CUDA_VISIBLE_DEVICES can choose one");
    return wfs_gpu_identify(0, device, error);
}

/* Opening it again would parse every shard once more. Only the thread that adds changes the list.
 */
static bool is_started(const wfs_gpu_ahead *self, const char *file)
{
    struct stat status;
    if (stat(file, &status) < 0)
        return false;
    wfs_stamp stamp = wfs_stamp_of(&status);
    for (const wfs_ahead_load *load = self->loads; load; load = load->next) {
        const wfs_manifest *manifest = load->checkpoint->manifest;
        for (size_t i = 0; i < manifest->source_count; i++)
            if (wfs_stamp_equal(wfs_source_stamp(manifest->sources[i]), &stamp))
                return true;
    }
    return false;
}

static int start(wfs_gpu_ahead *self, const char *file, wfs_error *error)
{
    WFS_AUTOFREE wfs_ahead_load *load = calloc(1, sizeof(*load));
    if (!load)
        return wfs_fail_memory(error);
    load->owner = self;
    load->request.ask = WFS_ASK_AHEAD;
    WFS_TRY(find_only_gpu(&load->request.device, error));
    WFS_AUTOPTR(wfs_checkpoint) checkpoint = load->checkpoint =
        wfs_checkpoint_open(NULL, file, error);
    if (!checkpoint)
        return wfs_fail_with(error, error);
    WFS_TRY(wfs_thread_start(&load->thread, ask, load, error));
    checkpoint = NULL;
    WFS_LOCK(&self->lock);
    load->next = self->loads;
    self->loads = WFS_STEAL(load);
    return 0;
}

void wfs_gpu_ahead_add(wfs_gpu_ahead *self, const char *file)
{
    wfs_error error;
    if (!is_started(self, file) && start(self, file, &error) < 0)
        note_obstacle(self, &error);
}

void wfs_gpu_ahead_wait(wfs_gpu_ahead *self)
{
    for (const wfs_ahead_load *load = self->loads; load; load = load->next)
        pthread_join(load->thread, NULL);
}

void wfs_gpu_ahead_report(wfs_gpu_ahead *self)
{
    WFS_LOCK(&self->lock);
    uint64_t loaded = 0;
    for (const wfs_ahead_load *load = self->loads; load; load = load->next)
        loaded += load->loaded;
    if (loaded)
        wfs_log("loaded %s onto the GPU ahead of the program", WFS_SIZE(loaded));
    if (self->obstacle.code)
        wfs_log("cannot load ahead onto a GPU: %s", self->obstacle.message);
}

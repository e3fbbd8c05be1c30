/* Plays the input as ioctls against the daemon's own operations, with no kernel and no GPU.
 *
 * This file stands in for libfuse's replies, and for the workers with a back end that reads what it
 * is asked to copy. A request starts as a valid one, into which the input writes bytes. */
#include <semaphore.h>
#include <stdio.h>
#include <string.h>

#include "backend/worker/client.h"
#include "base/size.h"
#include "fs/ioctl/call.h"
#include "fs/mount.h"
#include "fuzz.h"

#define MAX_REQUESTS 16
#define MESSAGE offsetof(struct wfs_ioc_header, message)

struct fuse_req {
    wfs_mount *mount;
    struct fuse_ctx caller;
    sem_t answered;
    int result;
    fuse_ino_t id;
    char *reply;
    size_t size;
};

void *fuse_req_userdata(fuse_req_t req)
{
    return req->mount;
}

const struct fuse_ctx *fuse_req_ctx(fuse_req_t req)
{
    return &req->caller;
}

int fuse_req_interrupted(fuse_req_t req)
{
    return 0;
}

void fuse_req_interrupt_func(fuse_req_t req, fuse_interrupt_func_t func, void *data)
{
}

int fuse_reply_err(fuse_req_t req, int err)
{
    req->result = -err;
    return sem_post(&req->answered);
}

int fuse_reply_entry(fuse_req_t req, const struct fuse_entry_param *e)
{
    req->id = e->ino;
    return fuse_reply_err(req, e->ino ? 0 : ENOENT);
}

int fuse_reply_open(fuse_req_t req, const struct fuse_file_info *fi)
{
    return fuse_reply_err(req, 0);
}

int fuse_reply_ioctl(fuse_req_t req, int result, const void *buf, size_t size)
{
    require(size == req->size, "the reply is as long as the request");
    memcpy(req->reply, buf, size);
    if (result < 0 && size >= sizeof(struct wfs_ioc_header))
        require_message(req->reply + MESSAGE, size - MESSAGE);
    return fuse_reply_err(req, -result);
}

static int read_transfer(wfs_backend *self, wfs_transfer *transfer, const wfs_buffers *buffers,
                         const wfs_progress_hook *progress, wfs_error *error)
{
    uint64_t end = 0;
    for (size_t i = 0; i < transfer->target_count; end += transfer->targets[i++].length)
        require(transfer->targets[i].offset == end && transfer->targets[i].buffer < buffers->count,
                "targets follow one another, in buffers that were given");
    require(end == transfer->layout.length && transfer->done <= end, "targets cover the layout");
    WFS_AUTOFREE char *bytes = malloc(end + 1);
    WFS_AUTO(wfs_reading) reading = {.io = WFS_IO_BUFFERED};
    WFS_TRY(wfs_layout_hold(&transfer->layout, error));
    require(wfs_read_ranges(&transfer->layout, 0, bytes, end, &reading, error) == 0,
            "what was accepted can be read");
    transfer->done = end;
    return 0;
}

wfs_backend *wfs_worker_backend_new(const wfs_device *device, const wfs_settings *settings,
                                    wfs_account account, wfs_error *error)
{
    wfs_backend *backend = wfs_host_backend_new(settings, error);
    if (backend)
        backend->copy = read_transfer;
    return backend;
}

void wfs_worker_expire(wfs_backend *backend)
{
}

pid_t wfs_worker_pid(wfs_backend *backend)
{
    return 0;
}

typedef struct input {
    const uint8_t *at;
    const uint8_t *end;
} input;

static unsigned take(input *in)
{
    return in->at < in->end ? *in->at++ : 0;
}

static int await(fuse_req_t request)
{
    while (sem_wait(&request->answered) < 0)
        continue;
    return request->result;
}

static fuse_ino_t open_path(fuse_req_t request, unsigned choice, struct fuse_file_info *file)
{
    static const char *const paths[][4] = {
        {"tensors", "model.safetensors"},
        {"tensors", "model.safetensors", "b"},
        {"tensors"},
        {"npy", "model.safetensors"},
        {"npy", "model.safetensors", "a.npy"},
        {"aligned", "model.safetensors"},
        {"meta", "model.safetensors.json"},
        {NULL},
    };
    request->id = FUSE_ROOT_ID;
    for (const char *const *name = paths[choice % WFS_COUNT(paths)]; *name; name++) {
        wfs_operations.lookup(request, request->id, *name);
        require(await(request) == 0, *name);
    }
    wfs_operations.open(request, request->id, file);
    require(await(request) == 0, "the node opens");
    return request->id;
}

static int send_ioctl(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file,
                      unsigned number, char *bytes, size_t size)
{
    request->reply = bytes;
    request->size = size;
    wfs_ioctl(request, id, _IOC(_IOC_READ | _IOC_WRITE, WFS_IOC_MAGIC, number, size), NULL, file, 0,
              bytes, size, size);
    return await(request);
}

/* Makes CALL a request that works on a checkpoint, and returns the size of its struct. */
static size_t make_valid(wfs_call *call, unsigned number)
{
    switch (number) {
    case _IOC_NR(WFS_IOC_GPU_COPY):
        call->copy.device.type = WFS_DEVICE_CUDA;
        call->copy.buffer_count = call->copy.piece_count = 1;
        call->copy.pieces[0] = (struct wfs_ioc_piece){WFS_COPY_THIS, .length = 5};
        return sizeof(call->copy);
    case _IOC_NR(WFS_IOC_ATTACH):
        call->attach.device.type = WFS_DEVICE_CPU;
        return sizeof(call->attach);
    case _IOC_NR(WFS_IOC_EVICT):
        return sizeof(call->evict);
    case _IOC_NR(WFS_IOC_EVICT_NAME):
        return sizeof(call->evict_name);
    case _IOC_NR(WFS_IOC_EXTENT):
        return sizeof(call->extent);
    case _IOC_NR(WFS_IOC_STATS):
        return sizeof(call->stats);
    case _IOC_NR(WFS_IOC_DESCRIBE):
        call->describe.subject = WFS_DESCRIBE_STATUS;
        return sizeof(call->describe);
    default:
        return sizeof(call->info);
    }
}

/* The fields lie in three places, with long arrays between them. */
static void spoil(wfs_call *call, input *in)
{
    static const size_t starts[] = {0, sizeof(struct wfs_ioc_header),
                                    offsetof(struct wfs_ioc_gpu_copy, pieces)};
    for (unsigned edits = take(in) % 8; edits; edits--) {
        unsigned place = take(in);
        size_t at = (place < WFS_COUNT(starts) ? starts[place] : place * 63) + take(in);
        for (unsigned length = take(in) % 9; length; length--)
            call->bytes[at++] = (char)take(in);
    }
}

static void play_request(fuse_req_t request, input *in, fuse_ino_t id, struct fuse_file_info *file)
{
    wfs_call call;
    memset(&call, 0, sizeof(call));
    send_ioctl(request, id, file, _IOC_NR(WFS_IOC_INFO), call.bytes, sizeof(call.info));
    uint64_t version = call.header.version;
    memset(&call, 0, sizeof(call));
    call.header.version = version;

    unsigned code = take(in);
    unsigned number = code % 8 + (code & 32 ? 8 : 0);
    size_t size = make_valid(&call, number);
    if (code & 8)
        size = (take(in) * 256 + take(in)) % sizeof(call.bytes);
    spoil(&call, in);
    request->caller.uid = code & 16 ? geteuid() + 1 : geteuid();
    int result = send_ioctl(request, id, file, number, call.bytes, size);
    require(result < 0 || !(code & 16) ||
                (number != _IOC_NR(WFS_IOC_GPU_COPY) && number != _IOC_NR(WFS_IOC_EVICT) &&
                 number != _IOC_NR(WFS_IOC_EVICT_NAME)),
            "another user neither copies to a GPU nor evicts");
    request->caller.uid = geteuid();
}

static const wfs_options *prepare(void)
{
    static wfs_options options;
    char socket[256];
    char mountpoint[256];
    if (options.source)
        return &options;
    snprintf(mountpoint, sizeof(mountpoint), "%s/mnt", scratch_directory());
    mkdir(mountpoint, 0700);
    char *source = (char *)scratch_write_model("model.safetensors");
    snprintf(socket, sizeof(socket), "-osocket=%s/socket", scratch_directory());
    char *words[] = {"weightfs", source, mountpoint, socket, NULL};
    wfs_error error = {0};
    require(wfs_options_parse(&options, 4, words, &error) == 0, error.message);
    return &options;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    wfs_error error = {0};
    WFS_AUTO(wfs_mount) mount;
    require(wfs_mount_open(&mount, prepare(), &error) == 0, error.message);
    struct fuse_req request = {&mount, {.uid = geteuid()}};
    sem_init(&request.answered, 0, 0);
    input in = {data, data + size};
    struct fuse_file_info file = {0};
    fuse_ino_t id = 0;
    for (unsigned count = 0; in.at < in.end && count < MAX_REQUESTS; count++) {
        unsigned choice = take(&in);
        if (!id || choice < 128)
            id = open_path(&request, choice, &file);
        play_request(&request, &in, id, &file);
    }
    wfs_mount_stop(&mount);
    sem_destroy(&request.answered);
    return 0;
}

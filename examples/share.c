/* Maps a checkpoint that all of this user's processes share, and says where each tensor lies.
 * The first run loads it. Later ones find it in memory, until `weightfsctl evict PATH`.
 *
 *     cc share.c -o share $(pkg-config --cflags --libs weightfs)
 *     ./share PATH [DEVICE]
 */
#include <stdio.h>

#include <weightfs/weightfs.h>

static void show_tensors(const wfs_checkpoint *checkpoint, const wfs_lease *lease)
{
    const char *data = wfs_lease_data(lease);
    for (size_t i = 0; i < wfs_checkpoint_count(checkpoint); i++) {
        const wfs_tensor *tensor = wfs_checkpoint_tensor(checkpoint, i);
        printf("%s: %s, %ju bytes at %p\n", tensor->name, tensor->dtype, (uintmax_t)tensor->size,
               (const void *)(data + tensor->layout_offset));
    }
}

int main(int argc, char **argv)
{
    if (argc != 2 && argc != 3) {
        fputs("usage: share PATH [cpu|cuda:N]\n", stderr);
        return 2;
    }
    const char *device = argc == 3 ? argv[2] : "cpu";
    wfs_error error;
    wfs_checkpoint *checkpoint = wfs_checkpoint_open(NULL, argv[1], &error);
    wfs_lease *lease = checkpoint ? wfs_attach(checkpoint, device, 0, NULL, NULL, &error) : NULL;
    if (!lease) {
        fprintf(stderr, "share: %s\n", error.message);
        wfs_checkpoint_close(checkpoint);
        return 1;
    }
    show_tensors(checkpoint, lease);
    wfs_lease_release(lease);
    wfs_checkpoint_close(checkpoint);
    return 0;
}

/* program PATH DEVICE: uses the first release's library, and prints each tensor's name and bytes.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <weightfs/weightfs.h>

static wfs_error error;

static void require(int condition)
{
    if (!condition) {
        fprintf(stderr, "failed: %s\n", error.message);
        exit(1);
    }
}

int main(int argc, char **argv)
{
    require(argc == 3);
    wfs_checkpoint *checkpoint = wfs_checkpoint_open(NULL, argv[1], &error);
    require(checkpoint != NULL);
    uint64_t size = wfs_checkpoint_layout_size(checkpoint);
    unsigned char *bytes = malloc(size);
    require(wfs_copy_to_host(checkpoint, &(wfs_piece){WFS_LAYOUT, 0, size, bytes}, 1, NULL, NULL,
                             &error) == 0);

    wfs_lease *lease = wfs_attach(checkpoint, argv[2], 0, NULL, NULL, &error);
    require(lease != NULL);
    require(strcmp(argv[2], "cpu") != 0 || memcmp(wfs_lease_data(lease), bytes, size) == 0);
    wfs_lease_release(lease);
    uint64_t freed = 0;
    require(wfs_keep(checkpoint, argv[2], NULL, NULL, &error) == 0);
    require(wfs_evict(argv[1], argv[2], 0, &freed, &error) == 0 && freed >= size);

    const wfs_tensor *tensor;
    for (size_t i = 0; (tensor = wfs_checkpoint_tensor(checkpoint, i)); i++) {
        printf("\n%s ", tensor->name);
        for (uint64_t at = 0; at < tensor->size; at++)
            printf("%02x", bytes[tensor->layout_offset + at]);
    }
    free(bytes);
    wfs_checkpoint_close(checkpoint);
    return 0;
}

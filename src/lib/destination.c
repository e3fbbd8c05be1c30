#include "lib/destination.h"

#include "base/size.h"

/* How far back to look for an allocation before asking the driver. Listing one twice is harmless,
 * whereas a full search would be quadratic. */
#define REMEMBERED 64

typedef struct destination {
    const wfs_manifest *manifest;
    wfs_transfer *transfer;
    wfs_gpu_allocation *allocations; /* all on one GPU */
    size_t count;
} destination;

static bool holds(const wfs_gpu_allocation *allocation, uint64_t address)
{
    return address >= allocation->base && address - allocation->base < allocation->size;
}

static int find(destination *self, uint64_t address, size_t *index, wfs_error *error)
{
    for (size_t back = 1; back <= wfs_min(self->count, REMEMBERED); back++) {
        *index = self->count - back;
        if (holds(&self->allocations[*index], address))
            return 0;
    }
    wfs_gpu_allocation allocation;
    WFS_TRY(wfs_gpu_locate(address, &allocation, error));
    if (!holds(&allocation, address))
        return wfs_fail(error, EINVAL, "the address %#jx is not GPU memory", (uintmax_t)address);
    if (self->count && !wfs_device_equal(&allocation.device, &self->allocations[0].device))
        return wfs_fail(error, EINVAL, "the destinations lie on more than one GPU");
    *index = self->count;
    return WFS_APPEND(self->allocations, self->count, allocation) ? 0 : wfs_fail_memory(error);
}

/* Memory without a handle may consist of several mappings, one after the other. */
static int send_piece(destination *self, const wfs_piece *piece, size_t number, wfs_error *error)
{
    uint64_t address = (uintptr_t)piece->to;
    size_t index;
    WFS_TRY(find(self, address, &index, error));
    for (uint64_t done = 0;;) {
        const wfs_gpu_allocation *allocation = &self->allocations[index];
        uint64_t length =
            wfs_min(piece->length - done, allocation->base + allocation->size - (address + done));
        wfs_piece part = {piece->tensor, piece->offset + done, length, wfs_pointer(address + done)};
        WFS_TRY(wfs_manifest_send_piece(self->manifest, &part, index, self->transfer, error));
        if ((done += length) == piece->length)
            return 0;
        if (allocation->has_handle || find(self, address + done, &index, error) < 0)
            return wfs_fail(error, EINVAL,
                            "piece %zu has %ju bytes, but its destination has room for %ju", number,
                            (uintmax_t)piece->length, (uintmax_t)done);
    }
}

int wfs_send_pieces_to_gpu(const wfs_manifest *manifest, const wfs_piece *pieces, size_t count,
                           wfs_transfer *transfer, wfs_device *device, wfs_error *error)
{
    destination self = {manifest, transfer};
    int result = 0;
    for (size_t i = 0; result == 0 && i < count; i++)
        if (pieces[i].length)
            result = send_piece(&self, &pieces[i], i, error);
    if (self.count)
        *device = self.allocations[0].device;
    free(self.allocations);
    return result;
}

/* All of libweightfs. The ioctls, which need no library, are in <weightfs/ioctl.h>. */
#ifndef WEIGHTFS_WEIGHTFS_H
#define WEIGHTFS_WEIGHTFS_H

#include <weightfs/checkpoint.h>
#include <weightfs/error.h>
#include <weightfs/fetch.h>
#include <weightfs/file.h>
#include <weightfs/resident.h>
#include <weightfs/slab.h>

#endif

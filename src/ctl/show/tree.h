/* A checkpoint's tensors as a tree of the parts of their names, for ls --tree. */
#pragma once

#include <weightfs/checkpoint.h>

#include "base/text.h"

/* Sets `failed` in OUT if memory runs out. */
void wfs_tree_text(wfs_text *out, const wfs_checkpoint *checkpoint, bool json);

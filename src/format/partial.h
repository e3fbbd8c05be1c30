/* Reading only those shards of an indexed checkpoint that hold certain tensors. */
#pragma once

#include "base/slice.h"
#include "format/parse.h"

/* A manifest of the shards in which the index places NAMES, with tensor numbers and a layout of its
 * own. NULL where that saves nothing, or where anything is amiss, which only parsing the whole
 * checkpoint can judge. Damage in the other shards goes unseen. */
wfs_manifest *wfs_fileset_parse_for(const wfs_fileset *fileset, const wfs_slice *names,
                                    size_t count);

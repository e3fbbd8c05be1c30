#include "format/derived/effort.h"

#include "base/size.h"

/* Several times what dequantising the largest published model takes. */
#define MAX_MEMORY WFS_GIB

int wfs_effort_check(const wfs_effort *effort, uint64_t visits_to_come, uint64_t memory,
                     wfs_error *error)
{
    if (wfs_glob_meter_is_spent(&effort->matching))
        return wfs_fail(error, EIO,
                        "matching long names or patterns reads more bytes than the limit of %d",
                        WFS_GLOB_BUDGET);
    if (effort->visits + visits_to_come > WFS_MAX_VISITS)
        return wfs_fail(error, EIO, "the steps times the tensors are over the limit of %d",
                        WFS_MAX_VISITS);
    if (memory > MAX_MEMORY)
        return wfs_fail(error, EIO, "describing its tensors takes more memory than the limit of %s",
                        WFS_SIZE(MAX_MEMORY));
    return 0;
}

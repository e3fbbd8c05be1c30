/* Asking for a copy of a checkpoint. This alone knows that a mount stands between the caller and
 * the service for a checkpoint inside it. */
#pragma once

#include "lib/checkpoint.h"
#include "service/client/client.h"

/* REQUEST is a WFS_ASK_ATTACH, WFS_ASK_KEEP, WFS_ASK_AHEAD or WFS_ASK_CLAIM with its device, and
 * for a claim its key and claimant. The rest of it is filled in. */
int wfs_ask_for_copy(wfs_checkpoint *checkpoint, wfs_service_request *request,
                     const wfs_progress_hook *progress, wfs_answer *answer, wfs_error *error);

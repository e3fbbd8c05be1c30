/* Published copies: memory that one client fills, under a key, for all who claim that key later. */
#pragma once

#include "service/server/server.h"

/* Answers WFS_ASK_CLAIM to its end, which for the builder may be long. CLAIM has the key. */
int wfs_publishing_answer(wfs_residents *table, wfs_attachment *claim, wfs_exchange *exchange,
                          const wfs_progress_hook *progress, wfs_error *error);

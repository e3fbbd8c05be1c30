/* Weights in formats that weightfs does not read: what each is, and the way to one that it does. */
#pragma once

#include "format/reader.h"

#define WFS_UNREAD ", which weightfs does not read; "
#define WFS_UNREAD_TAR                                                                             \
    "a tar archive" WFS_UNREAD "unpack it with `tar -xf`, and name the checkpoint in it"
#define WFS_UNREAD_OLD_PICKLE                                                                      \
    "a pickle of protocol 0 or 1" WFS_UNREAD "load it, and save it with a later protocol"
#define WFS_UNZIP "unpack it with `unzip`, and name the checkpoint in it"

/* Each gives such a message, or NULL. */
const char *wfs_unread_by_name(const char *name);
const char *wfs_unread_by_content(const wfs_head *head);
/* An archive, a compressed file or an old pickle, of whatever. A zip and a tar may yet be read. */
const char *wfs_unread_wrapping(const wfs_head *head);

typedef void (*wfs_unread_visitor)(void *context, const char *name, const char *message);
/* Visits those in DIRECTORY that are not listed as checkpoints. Of a set of parts, only the first
 * counts. An archive or a pickle may hold anything, so it counts if its name suggests weights, or
 * IS_LAST_HOPE says that no checkpoint has been found. */
void wfs_unread_list(wfs_store *store, const char *directory, bool is_last_hope,
                     wfs_unread_visitor visit, void *context);

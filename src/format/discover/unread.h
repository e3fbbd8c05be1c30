/* Weights in formats that weightfs does not read: what each is, and the way to one that it does. */
#pragma once

#include "format/reader.h"

/* Each gives such a message, or NULL. */
const char *wfs_unread_by_name(const char *name);
const char *wfs_unread_by_content(const wfs_head *head);

typedef void (*wfs_unread_visitor)(void *context, const char *name, const char *message);
/* Visits those in DIRECTORY, by their names. Of a set of parts, only the first counts. */
void wfs_unread_list(const char *directory, wfs_unread_visitor visit, void *context);

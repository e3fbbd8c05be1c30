/* A node's owner, mode and times, which follow its source, and its extended attributes. */
#pragma once

#include "fs/tree/node.h"

/* Measures a file first, if need be. */
int wfs_node_stat(wfs_node *node, struct stat *status, wfs_error *error);

/* Appends the value of the attribute NAME; -ENODATA if the node has none such. */
int wfs_xattr_get(const wfs_node *node, const char *name, wfs_text *value);
/* Appends the names, each followed by a NUL. */
void wfs_xattr_list(const wfs_node *node, wfs_text *names);

/* File names for things that are not files: tensors, sets of shards, generated documents. */
#pragma once

#include "base/hash.h"
#include "base/text.h"

/* Leaves room for ".npy" within NAME_MAX. */
#define WFS_TENSOR_NAME_MAX 251

/* Appends NAME with %XX for "%", "/", whatever is not printable, and a leading "." or "-". */
void wfs_name_escape(wfs_text *out, const char *name, size_t length);
/* True only if escaping would leave NAME as it is. */
bool wfs_name_is_plain(const char *name, size_t length);

/* Leaves the name in TEXT alone if it has at most LIMIT bytes and is not in TAKEN. Otherwise cuts
 * it between characters as far as needed, and ends it in "~" and 16 hex digits. */
void wfs_name_fit(wfs_text *text, size_t limit, const wfs_table *taken);

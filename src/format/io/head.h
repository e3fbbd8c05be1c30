/* The start of a file, by which its format is told. */
#pragma once

#include "source/source.h"

/* All of the file, if it is shorter than `bytes`. */
typedef struct wfs_head {
    unsigned char bytes[4096];
    size_t length;
} wfs_head;

int wfs_head_read(wfs_source *source, wfs_head *head, wfs_error *error);
bool wfs_head_starts(const wfs_head *head, const char *magic, size_t length);
bool wfs_head_has(const wfs_head *head, const char *text);
/* What a failed download looks like and what to do about it; NULL if this is not one. */
const char *wfs_head_diagnose(const wfs_head *head);
/* Empty, or nothing but zeros. */
bool wfs_head_is_blank(const wfs_head *head);

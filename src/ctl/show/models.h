/* The list of every checkpoint below a directory, for `weightfsctl ls`. */
#pragma once

#include "ctl/command.h"

typedef struct wfs_model_list {
    wfs_text text; /* a table or JSON, as the arguments ask */
    size_t count;  /* of checkpoints */
    size_t damaged;
} wfs_model_list;

/* Reads only the headers. LIST is zero at first. Fails if PATH itself cannot be looked at. */
int wfs_model_list_make(wfs_model_list *list, const wfs_arguments *arguments, const char *path,
                        wfs_error *error);
void wfs_model_list_clear(wfs_model_list *list);

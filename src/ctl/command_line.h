/* Reads weightfsctl's command line and prints its help, both from what the commands declare. */
#pragma once

#include "ctl/command.h"

typedef struct wfs_command_line {
    const wfs_command *const *commands; /* set by the caller; ends with NULL */
    const wfs_command *command;         /* the one that is named, or NULL */
    wfs_arguments arguments;
    wfs_text options; /* holds arguments.options */
    bool wants_help;
    bool wants_version;
} wfs_command_line;

/* On success there is a command to run, unless the help or the version is wanted. */
int wfs_command_line_parse(wfs_command_line *self, int argc, char **argv, wfs_error *error);
/* Prints the help or the version. */
int wfs_command_line_explain(const wfs_command_line *self, wfs_error *error);
void wfs_command_line_clear(wfs_command_line *self);

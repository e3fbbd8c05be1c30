/* weightfsctl: runs one command, and turns its result into a status. */
#include "ctl/command_line.h"

/* In the order of the help. */
static const wfs_command *const commands[] = {
    &wfs_command_run,    &wfs_command_ls,     &wfs_command_cat,
    &wfs_command_stats,  &wfs_command_check,  &wfs_command_diff,
    &wfs_command_fetch,  &wfs_command_export, &wfs_command_pack,
    &wfs_command_unpack, &wfs_command_bench,  &wfs_command_status,
    &wfs_command_load,   &wfs_command_evict,  NULL,
};

int main(int argc, char **argv)
{
    WFS_AUTO(wfs_command_line) line = {.commands = commands};
    wfs_error error;
    if (wfs_command_line_parse(&line, argc, argv, &error) < 0)
        return wfs_wrong_usage(line.command, error.message);
    int status;
    if (line.wants_help || line.wants_version)
        status = wfs_command_line_explain(&line, &error);
    else
        status = line.command->run(&line.arguments, &error);
    if (status >= 0)
        return status;
    fprintf(stderr, "weightfsctl: %s\n", error.message);
    return WFS_EXIT_FAULT;
}

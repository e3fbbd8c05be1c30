/* The commands of weightfsctl, and what they share. */
#pragma once

#include <stdio.h>

#include <weightfs/weightfs.h>

#include "lib/checkpoint.h"
#include "source/stores/remote_store.h"

enum {
    WFS_EXIT_FINE = 0,
    WFS_EXIT_FAULT = 1,
    WFS_EXIT_USAGE = 2,
};

/* Most strings are borrowed from the command line. */
typedef struct wfs_arguments {
    const char *paths[2];  /* the words after the command, of which the second may be a name */
    char *shown;           /* the first path as messages name it, or NULL; owned */
    const char *device;    /* NULL if not given */
    const char **prefixes; /* ends with NULL */
    const char *options;   /* every -o, each followed by a comma; NULL if not given */
    wfs_engine *engine;    /* made from those, except for `run` */
    char **command;        /* of `run`; ends with NULL */
    uint64_t shard_size;   /* 0 for one file */
    unsigned runs;
    bool json;
    bool all;
    bool check;
    bool cold;
    bool force;
    bool hashes;
    bool keep_going;
    bool raw;
    bool npy;
    bool tree;
    bool values;
    bool verbose;
} wfs_arguments;

#define WFS_DEFAULT_DEVICE "cuda:0"

/* Opens the checkpoint at path number WHICH, and gives the MANIFEST that this process can read. */
static inline int wfs_open_readable(const wfs_arguments *arguments, size_t which,
                                    wfs_checkpoint **checkpoint, const wfs_manifest **manifest,
                                    wfs_error *error)
{
    *checkpoint = wfs_checkpoint_open(arguments->engine, arguments->paths[which], error);
    *manifest = *checkpoint ? wfs_checkpoint_readable(*checkpoint, error) : NULL;
    return *manifest ? 0 : wfs_fail_with(error, error);
}

/* Each returns an exit status, or a negative number with an error for main to print. */
int wfs_command_bench(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_cat(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_check(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_diff(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_evict(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_export(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_fetch(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_load(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_ls(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_pack(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_run(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_stats(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_status(const wfs_arguments *arguments, wfs_error *error);
int wfs_command_unpack(const wfs_arguments *arguments, wfs_error *error);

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
    const char *base;      /* NULL if not given */
    const char **prefixes; /* ends with NULL */
    const char **models;   /* ends with NULL */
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
    bool prometheus;
    bool raw;
    bool npy;
    bool share;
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

#define WFS_MOST_OPTIONS 8

/* An option that a command takes. command_line.c knows how to read it. */
typedef struct wfs_command_option {
    const char *name; /* without the dashes */
    const char *help; /* one short line: the man page has the rest */
} wfs_command_option;

/* All that the command line, the help and bash's completion know of a command. */
typedef struct wfs_command {
    const char *name;
    const char *words; /* what follows the name, as the help shows it */
    int least;         /* of those words */
    int most;
    const char *expects; /* what those are, for "NAME takes ..." */
    bool runs_a_program; /* its words are a command line, whose options are not ours */
    const char *summary;
    wfs_command_option options[WFS_MOST_OPTIONS + 1]; /* ends with an empty one */
    const char *example;                              /* follows "weightfsctl " */
    /* Returns an exit status, or a negative number with an error for main to print. */
    int (*run)(const wfs_arguments *arguments, wfs_error *error);
} wfs_command;

/* Prints MESSAGE and where to find help, and returns WFS_EXIT_USAGE. COMMAND may be NULL. */
int wfs_wrong_usage(const wfs_command *command, const char *message);

extern const wfs_command wfs_command_bench;
extern const wfs_command wfs_command_cat;
extern const wfs_command wfs_command_check;
extern const wfs_command wfs_command_diff;
extern const wfs_command wfs_command_evict;
extern const wfs_command wfs_command_export;
extern const wfs_command wfs_command_fetch;
extern const wfs_command wfs_command_load;
extern const wfs_command wfs_command_ls;
extern const wfs_command wfs_command_pack;
extern const wfs_command wfs_command_run;
extern const wfs_command wfs_command_stats;
extern const wfs_command wfs_command_status;
extern const wfs_command wfs_command_unpack;

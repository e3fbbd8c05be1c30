/* weightfsctl: reads the command line, runs one command, and turns its result into a status. */
#include <getopt.h>
#include <string.h>

#include "base/size.h"
#include "ctl/command.h"

#define DEFAULT_RUNS 5
#define MAX_RUNS 1000

static const char usage[] =
    "Usage: weightfsctl COMMAND PATH [OPTION...]\n"
    "       weightfsctl run [-v] [-o OPTION,...] -- PROGRAM [ARGUMENT...]\n"
    "\n"
    "  run -- PROGRAM     run it unchanged, and speed up its copies to the GPU\n"
    "  ls PATH            list a checkpoint's tensors\n"
    "  cat PATH NAME      write a tensor's bytes; on a terminal, its values\n"
    "  stats PATH [GLOB]  show each tensor's range, mean, deviation, zeros, NaN and histogram\n"
    "  check PATH         read every byte of every checkpoint at or below PATH\n"
    "  diff PATH PATH     compare two checkpoints by value, worst tensor first\n"
    "  fetch URL          bring a model into a local directory, and print that\n"
    "  export PATH OUT    write a checkpoint as a .safetensors or .gguf file\n"
    "  pack PATH OUT      write a model's directory again, with its safetensors packed\n"
    "  unpack PATH OUT    give back the original files\n"
    "  bench PATH         load a checkpoint, verify it, and print its speed beside the link's\n"
    "  status [PATH]      show a service's counters, memory and resident copies, and the cache\n"
    "  load PATH          make a checkpoint resident, and keep it until it is evicted\n"
    "  evict PATH         drop a checkpoint's resident copies\n"
    "\n"
    "PATH is a checkpoint file, an index, or a directory that holds one model, inside a mount or\n"
    "outside; the id of a model in the Hugging Face cache; or a URL: hf://ORG/NAME[@REV][/PATH],\n"
    "s3://BUCKET/PREFIX or http(s)://HOST/FILE. A mount keeps its own resident copies; any other\n"
    "path, or none, means your own service, which starts on demand.\n"
    "\n"
    "  --json           print JSON\n"
    "  --tree           ls: as a tree, with repeated layers folded\n"
    "  --npy            cat: write an .npy file\n"
    "  --values         cat: print the values; check: also fail on NaN or infinity\n"
    "  --hashes         check: also compare each blob of a cache with the SHA-256 in its name\n"
    "  --strip-prefix P diff: drop P from the names that start with it; may be repeated\n"
    "  --raw            diff, stats: leave scales that are separate tensors unapplied\n"
    "  --shard-size N   export: start another file where the tensors pass N, as in 5G\n"
    "  --force          export: replace files that exist\n"
    "  --keep-going     unpack: write all that is not damaged, and say what is\n"
    "  --device DEVICE  bench, load, evict: cpu or cuda:N (default cuda:0; for evict, all)\n"
    "  --all            evict: every copy that no process holds; PATH may be left out\n"
    "  --check          status: fail if no service is running\n"
    "  --runs N         bench: how many loads to time after the first (default 5)\n"
    "  --cold           bench: drop the files from the page cache before each load\n"
    "  -o OPTION,...    run, bench, check: how to copy, as in threads=8,io=direct\n"
    "  -v, --verbose    run: say at the end what was accelerated, and why not the rest\n"
    "  -h, --help       print this\n"
    "  -V, --version    print the release\n"
    "\n"
    "Exit status: 0 fine (warnings included), 1 a fault found, 2 wrong usage; for run, the\n"
    "program's.\n";

/* Each has a letter, by which this file knows it. Only h, o, v and V can be typed as one. */
static const struct option long_options[] = {
    {"all", no_argument, NULL, 'a'},          {"cold", no_argument, NULL, 'c'},
    {"device", required_argument, NULL, 'd'}, {"help", no_argument, NULL, 'h'},
    {"json", no_argument, NULL, 'j'},         {"options", required_argument, NULL, 'o'},
    {"runs", required_argument, NULL, 'r'},   {"strip-prefix", required_argument, NULL, 's'},
    {"values", no_argument, NULL, 'f'},       {"verbose", no_argument, NULL, 'v'},
    {"version", no_argument, NULL, 'V'},      {"force", no_argument, NULL, 'F'},
    {"raw", no_argument, NULL, 'R'},          {"shard-size", required_argument, NULL, 'S'},
    {"hashes", no_argument, NULL, 'H'},       {"npy", no_argument, NULL, 'n'},
    {"tree", no_argument, NULL, 't'},         {"keep-going", no_argument, NULL, 'k'},
    {"check", no_argument, NULL, 'C'},        {0},
};

typedef struct command {
    const char *name;
    int (*run)(const wfs_arguments *arguments, wfs_error *error);
    int least; /* words after it */
    int most;
    const char *words;   /* what those are */
    const char *options; /* the letters of long_options that it takes */
} command;

static const command commands[] = {
    {"bench", wfs_command_bench, 1, 1, "one path", "cdjor"},
    {"cat", wfs_command_cat, 2, 2, "a path and a tensor's name", "fjn"},
    {"check", wfs_command_check, 1, 1, "one path", "fHjo"},
    {"diff", wfs_command_diff, 2, 2, "two paths", "jRs"},
    {"evict", wfs_command_evict, 1, 1, "one path", "adj"},
    {"export", wfs_command_export, 2, 2, "a path and a file to write", "FjS"},
    {"fetch", wfs_command_fetch, 1, 1, "one URL", "j"},
    {"load", wfs_command_load, 1, 1, "one path", "dj"},
    {"ls", wfs_command_ls, 1, 1, "one path", "jt"},
    {"pack", wfs_command_pack, 2, 2, "a path and a directory to write", "j"},
    {"run", wfs_command_run, 1, INT_MAX, "a program", "ov"},
    {"stats", wfs_command_stats, 1, 2, "a path and at most one pattern", "jR"},
    {"status", wfs_command_status, 0, 1, "one path", "Cj"},
    {"unpack", wfs_command_unpack, 2, 2, "a path and a directory to write", "jk"},
};

typedef struct invocation {
    const command *command;
    wfs_arguments arguments;
    size_t prefix_count;
    wfs_text options; /* every -o, joined by commas */
    bool given[128];  /* by letter */
} invocation;

static void invocation_clear(invocation *self)
{
    wfs_engine_unref(self->arguments.engine);
    wfs_text_clear(&self->options);
    free(self->arguments.prefixes);
    free(self->arguments.shown);
}

static int parse_runs(const char *text, unsigned *runs, wfs_error *error)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > MAX_RUNS)
        return wfs_fail(error, EINVAL, "--runs %s: give a number from 1 to %d", text, MAX_RUNS);
    *runs = (unsigned)number;
    return 0;
}

static int parse_shard_size(const char *text, uint64_t *size, wfs_error *error)
{
    WFS_TRY(wfs_option_size("--shard-size", text, size, error));
    if (*size == 0)
        return wfs_fail(error, EINVAL, "--shard-size %s: give a size above 0", text);
    return 0;
}

static int parse_device(const char *text, const char **device, wfs_error *error)
{
    int ordinal;
    if (*device && strcmp(*device, text) != 0)
        return wfs_fail(error, EINVAL, "--device is given twice; name one");
    *device = text;
    return wfs_device_ordinal(text, &ordinal, error);
}

/* Does nothing for an option that has no value. */
static int take_value(invocation *self, int letter, const char *value, wfs_error *error)
{
    wfs_arguments *arguments = &self->arguments;
    switch (letter) {
    case 'd':
        return parse_device(value, &arguments->device, error);
    case 'o':
        wfs_text_printf(&self->options, "%s,", value);
        arguments->options = self->options.data;
        return self->options.failed ? wfs_fail_memory(error) : 0;
    case 'r':
        return parse_runs(value, &arguments->runs, error);
    case 's':
        arguments->prefixes[self->prefix_count++] = value;
        return 0;
    case 'S':
        return parse_shard_size(value, &arguments->shard_size, error);
    default:
        return 0;
    }
}

static void take_flags(wfs_arguments *arguments, const bool *given)
{
    arguments->all = given['a'];
    arguments->check = given['C'];
    arguments->cold = given['c'];
    arguments->force = given['F'];
    arguments->hashes = given['H'];
    arguments->json = given['j'];
    arguments->keep_going = given['k'];
    arguments->npy = given['n'];
    arguments->raw = given['R'];
    arguments->tree = given['t'];
    arguments->values = given['f'];
    arguments->verbose = given['v'];
}

/* WORD is the last that getopt has passed. */
static int fail_unknown(const char *word, wfs_error *error)
{
    if (optopt && strncmp(word, "--", 2) != 0)
        return wfs_fail(error, EINVAL, "-%c: no such option", optopt);
    return wfs_fail(error, EINVAL, "%s: no such option", word);
}

/* Leaves the command and its words in ARGV from optind on. */
static int parse_options(invocation *self, int argc, char **argv, wfs_error *error)
{
    self->arguments.prefixes = calloc((size_t)argc + 1, sizeof(char *));
    if (!self->arguments.prefixes)
        return wfs_fail_memory(error);
    /* The options of a program that is to be run are its own, even without `--`. So getopt starts
     * after `run`, and + stops it at the first word that is no option. */
    bool is_run = argc > 1 && strcmp(argv[1], "run") == 0;
    const char *letters = is_run ? "+:ho:vV" : ":ho:vV";
    if (is_run)
        optind++;
    for (int letter; (letter = getopt_long(argc, argv, letters, long_options, NULL)) > 0;) {
        if (letter == ':')
            return wfs_fail(error, EINVAL, "%s needs a value", argv[optind - 1]);
        if (letter == '?')
            return fail_unknown(argv[optind - 1], error);
        self->given[letter] = true;
        WFS_TRY(take_value(self, letter, optarg, error));
    }
    if (is_run)
        argv[--optind] = argv[1];
    take_flags(&self->arguments, self->given);
    return 0;
}

static const command *find_command(const char *name)
{
    for (size_t i = 0; i < WFS_COUNT(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return &commands[i];
    return NULL;
}

/* COUNT words follow the command. */
static int check_usage(const invocation *self, int count, wfs_error *error)
{
    const command *chosen = self->command;
    const wfs_arguments *arguments = &self->arguments;
    int least = arguments->all ? 0 : chosen->least;
    if (count < least || count > chosen->most)
        return wfs_fail(error, EINVAL, "%s takes %s", chosen->name, chosen->words);
    if (chosen->run == wfs_command_cat && arguments->json + arguments->npy + arguments->values > 1)
        return wfs_fail(error, EINVAL, "cat takes one of --json, --npy and --values");
    for (const struct option *option = long_options; option->name; option++)
        if (self->given[option->val] && !strchr(chosen->options, option->val))
            return wfs_fail(error, EINVAL, "%s does not take --%s", chosen->name, option->name);
    return 0;
}

static int parse_command(invocation *self, int count, char **words, wfs_error *error)
{
    if (count < 1)
        return wfs_fail(error, EINVAL, "give a command");
    self->command = find_command(words[0]);
    if (!self->command)
        return wfs_fail(error, EINVAL, "%s: no such command", words[0]);
    WFS_TRY(check_usage(self, count - 1, error));
    self->arguments.command = words + 1;
    if (self->command->run == wfs_command_run)
        return 0;
    for (int i = 1; i < count; i++)
        self->arguments.paths[i - 1] = words[i];
    if (count > 1 && !(self->arguments.shown = wfs_path_to_show(words[1])))
        return wfs_fail_memory(error);
    self->arguments.engine = wfs_engine_new(self->arguments.options, error);
    return self->arguments.engine ? 0 : -EINVAL;
}

static int wrong_usage(const wfs_error *error)
{
    fprintf(stderr, "weightfsctl: %s\nTry `weightfsctl --help`.\n", error->message);
    return WFS_EXIT_USAGE;
}

int main(int argc, char **argv)
{
    WFS_AUTO(invocation) self = {.arguments = {.runs = DEFAULT_RUNS}};
    wfs_error error;
    if (parse_options(&self, argc, argv, &error) < 0)
        return wrong_usage(&error);
    if (self.given['h'] || self.given['V']) {
        fputs(self.given['h'] ? usage : "weightfsctl " WFS_VERSION "\n", stdout);
        return fflush(stdout) == 0 ? WFS_EXIT_FINE : WFS_EXIT_FAULT;
    }
    if (parse_command(&self, argc - optind, argv + optind, &error) < 0)
        return wrong_usage(&error);
    int status = self.command->run(&self.arguments, &error);
    if (status >= 0)
        return status;
    fprintf(stderr, "weightfsctl: %s\n", error.message);
    return WFS_EXIT_FAULT;
}

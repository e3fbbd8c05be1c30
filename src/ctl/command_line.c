#include "ctl/command_line.h"

#include <assert.h>
#include <ctype.h>
#include <getopt.h>
#include <string.h>

#include "base/size.h"
#include "ctl/output.h"

#define DEFAULT_RUNS 5
#define MAX_RUNS 1000
/* getopt returns this plus the index for an option that has no letter. */
#define FIRST_CODE 256
/* Where the second column of the help starts. */
#define HELP_COLUMN 28

static const char about_paths[] =
    "PATH is a checkpoint file, an index, or a directory that holds one model, inside a mount or\n"
    "outside; the id of a model in the Hugging Face cache; or a URL: hf://ORG/NAME[@REV][/PATH],\n"
    "s3://BUCKET/PREFIX or http(s)://HOST/FILE. A mount keeps its own resident copies; any other\n"
    "path, or none, means your own service, which starts on demand.\n";

static const char about_the_rest[] =
    "`weightfsctl COMMAND --help` (or -h) explains a command's options, and gives an example.\n"
    "`weightfsctl --version` (or -V) prints the release.\n"
    "\n"
    "Exit status: 0 fine (warnings included), 1 a fault found, 2 wrong usage; for run, the\n"
    "program's.\n";

/* LIST has room for every word of the command line. */
static int append(const char **list, const char *value)
{
    while (*list)
        list++;
    *list = value;
    return 0;
}

static int take_once(const char *name, const char **member, const char *value, wfs_error *error)
{
    if (*member && strcmp(*member, value) != 0)
        return wfs_fail(error, EINVAL, "%s is given twice; name one", name);
    *member = value;
    return 0;
}

static int take_base(wfs_command_line *self, const char *value, wfs_error *error)
{
    return take_once("--base", &self->arguments.base, value, error);
}

static int take_device(wfs_command_line *self, const char *value, wfs_error *error)
{
    int ordinal;
    WFS_TRY(take_once("--device", &self->arguments.device, value, error));
    return wfs_device_ordinal(value, &ordinal, error);
}

static int take_model(wfs_command_line *self, const char *value, wfs_error *error)
{
    return append(self->arguments.models, value);
}

static int take_options(wfs_command_line *self, const char *value, wfs_error *error)
{
    wfs_text_printf(&self->options, "%s,", value);
    self->arguments.options = self->options.data;
    return self->options.failed ? wfs_fail_memory(error) : 0;
}

static int take_prefix(wfs_command_line *self, const char *value, wfs_error *error)
{
    return append(self->arguments.prefixes, value);
}

static int take_runs(wfs_command_line *self, const char *value, wfs_error *error)
{
    char *end;
    long number = strtol(value, &end, 10);
    if (*end || number < 1 || number > MAX_RUNS)
        return wfs_fail(error, EINVAL, "--runs %s: give a number from 1 to %d", value, MAX_RUNS);
    self->arguments.runs = (unsigned)number;
    return 0;
}

static int take_shard_size(wfs_command_line *self, const char *value, wfs_error *error)
{
    WFS_TRY(wfs_option_size("--shard-size", value, &self->arguments.shard_size, error));
    if (self->arguments.shard_size == 0)
        return wfs_fail(error, EINVAL, "--shard-size %s: give a size above 0", value);
    return 0;
}

/* How an option is read. What it means is up to each command that takes it. */
typedef struct known_option {
    const char *name;
    char letter;       /* or 0 */
    size_t flag;       /* without a value: the offset of the bool that it sets */
    const char *value; /* what the help calls it, or NULL */
    int (*take)(wfs_command_line *self, const char *value, wfs_error *error);
} known_option;

#define FLAG(member) .flag = offsetof(wfs_command_line, member)

static const known_option known[] = {
    {"all", FLAG(arguments.all)},
    {"base", .value = "PATH", take_base},
    {"check", FLAG(arguments.check)},
    {"cold", FLAG(arguments.cold)},
    {"device", .value = "DEVICE", take_device},
    {"force", FLAG(arguments.force)},
    {"hashes", FLAG(arguments.hashes)},
    {"help", 'h', FLAG(wants_help)},
    {"json", FLAG(arguments.json)},
    {"keep-going", FLAG(arguments.keep_going)},
    {"model", .value = "PATH", take_model},
    {"npy", FLAG(arguments.npy)},
    {"options", 'o', .value = "OPTION,...", take_options},
    {"prometheus", FLAG(arguments.prometheus)},
    {"raw", FLAG(arguments.raw)},
    {"runs", .value = "N", take_runs},
    {"shard-size", .value = "SIZE", take_shard_size},
    {"share", FLAG(arguments.share)},
    {"strip-prefix", .value = "PREFIX", take_prefix},
    {"tree", FLAG(arguments.tree)},
    {"values", FLAG(arguments.values)},
    {"verbose", 'v', FLAG(arguments.verbose)},
    {"version", 'V', FLAG(wants_version)},
};

static const wfs_command *find_command(const wfs_command_line *self, const char *name)
{
    for (const wfs_command *const *command = self->commands; *command; command++)
        if (strcmp(name, (*command)->name) == 0)
            return *command;
    return NULL;
}

/* WORD is the last that getopt has passed. */
static int fail_unknown(const char *word, wfs_error *error)
{
    if (optopt && strncmp(word, "--", 2) != 0)
        return wfs_fail(error, EINVAL, "-%c: no such option", optopt);
    return wfs_fail(error, EINVAL, "%s: no such option", word);
}

/* Marks the options in GIVEN, and leaves the command and its words in ARGV from optind on. */
static int parse_options(wfs_command_line *self, int argc, char **argv, bool *given,
                         wfs_error *error)
{
    struct option options[WFS_COUNT(known) + 1] = {{0}};
    for (size_t i = 0; i < WFS_COUNT(known); i++) {
        options[i].name = known[i].name;
        options[i].has_arg = known[i].value ? required_argument : no_argument;
        options[i].val = known[i].letter ? known[i].letter : FIRST_CODE + (int)i;
    }
    /* The options of a program that is to be run are its own, even without `--`. So getopt starts
     * after the command, and + stops it at the first word that is no option. */
    bool has_program = self->command && self->command->runs_a_program;
    const char *letters = has_program ? "+:ho:vV" : ":ho:vV";
    if (has_program)
        optind++;
    for (int code; (code = getopt_long(argc, argv, letters, options, NULL)) > 0;) {
        if (code == ':')
            return wfs_fail(error, EINVAL, "%s needs a value", argv[optind - 1]);
        if (code == '?')
            return fail_unknown(argv[optind - 1], error);
        size_t i = 0;
        while (options[i].val != code)
            i++;
        given[i] = true;
        if (known[i].take)
            WFS_TRY(known[i].take(self, optarg, error));
        else
            *(bool *)((char *)self + known[i].flag) = true;
    }
    if (has_program)
        argv[--optind] = argv[1];
    return 0;
}

static bool takes_option(const wfs_command *command, const char *name)
{
    for (const wfs_command_option *option = command->options; option->name; option++)
        if (strcmp(option->name, name) == 0)
            return true;
    return false;
}

/* COUNT words follow the command. */
static int check_usage(const wfs_command_line *self, int count, const bool *given, wfs_error *error)
{
    const wfs_command *command = self->command;
    int least = self->arguments.all ? 0 : command->least;
    if (count < least || count > command->most)
        return wfs_fail(error, EINVAL, "%s takes %s", command->name, command->expects);
    for (size_t i = 0; i < WFS_COUNT(known); i++)
        if (given[i] && !takes_option(command, known[i].name))
            return wfs_fail(error, EINVAL, "%s does not take --%s", command->name, known[i].name);
    return 0;
}

static int take_words(wfs_command_line *self, int count, char **words, wfs_error *error)
{
    wfs_arguments *arguments = &self->arguments;
    arguments->command = words;
    if (self->command->runs_a_program)
        return 0;
    for (int i = 0; i < count; i++)
        arguments->paths[i] = words[i];
    if (count > 0 && !(arguments->shown = wfs_path_to_show(words[0])))
        return wfs_fail_memory(error);
    arguments->engine = wfs_engine_new(arguments->options, error);
    return arguments->engine ? 0 : -EINVAL;
}

int wfs_command_line_parse(wfs_command_line *self, int argc, char **argv, wfs_error *error)
{
    self->arguments.runs = DEFAULT_RUNS;
    self->arguments.prefixes = calloc((size_t)argc + 1, sizeof(char *));
    self->arguments.models = calloc((size_t)argc + 1, sizeof(char *));
    if (!self->arguments.prefixes || !self->arguments.models)
        return wfs_fail_memory(error);
    if (argc > 1)
        self->command = find_command(self, argv[1]);
    bool given[WFS_COUNT(known)] = {0};
    WFS_TRY(parse_options(self, argc, argv, given, error));
    /* Options may also come before the command. */
    if (optind < argc && !(self->command = find_command(self, argv[optind])))
        return wfs_fail(error, EINVAL, "%s: no such command", argv[optind]);
    if (self->wants_help || self->wants_version)
        return 0;
    if (!self->command)
        return wfs_fail(error, EINVAL, "give a command");
    int count = argc - optind - 1;
    WFS_TRY(check_usage(self, count, given, error));
    return take_words(self, count, argv + optind + 1, error);
}

void wfs_command_line_clear(wfs_command_line *self)
{
    wfs_engine_unref(self->arguments.engine);
    wfs_text_clear(&self->options);
    free(self->arguments.prefixes);
    free(self->arguments.models);
    free(self->arguments.shown);
}

/* "-o, --options OPTION,...", where SEPARATOR follows the letter. */
static void add_option(wfs_text *out, const char *name, const char *separator)
{
    const known_option *option = known;
    while (strcmp(option->name, name) != 0) {
        option++;
        assert(option < known + WFS_COUNT(known));
    }
    if (option->letter)
        wfs_text_printf(out, "-%c%s", option->letter, separator);
    wfs_text_printf(out, "--%s", name);
    if (option->value)
        wfs_text_printf(out, " %s", option->value);
}

static void add_command_help(wfs_text *out, const wfs_command *command)
{
    wfs_text_printf(out, "Usage: weightfsctl %s [OPTION...] %s\n\n%c%s.\n\n", command->name,
                    command->words, toupper(*command->summary), command->summary + 1);
    for (const wfs_command_option *option = command->options; option->name; option++) {
        size_t start = out->length;
        wfs_text_puts(out, "  ");
        add_option(out, option->name, ", ");
        wfs_text_printf(out, "%*s%s\n", (int)wfs_sub_sat(HELP_COLUMN, out->length - start), "",
                        option->help);
    }
    wfs_text_printf(out, "\nExample:\n  weightfsctl %s\n\nweightfsctl(1) has the details.\n",
                    command->example);
}

static void add_overview(wfs_text *out, const wfs_command *const *commands)
{
    wfs_text_puts(out, "Usage: weightfsctl COMMAND [OPTION...] PATH...\n\n");
    for (; *commands; commands++) {
        const wfs_command *command = *commands;
        wfs_text_printf(out, "  %s", command->name);
        for (const wfs_command_option *option = command->options; option->name; option++) {
            wfs_text_puts(out, " [");
            add_option(out, option->name, "|");
            wfs_text_puts(out, "]");
        }
        wfs_text_printf(out, " %s\n      %s\n", command->words, command->summary);
    }
    wfs_text_printf(out, "\n%s\n%s", about_paths, about_the_rest);
}

int wfs_command_line_explain(const wfs_command_line *self, wfs_error *error)
{
    WFS_AUTO(wfs_text) out = {0};
    if (!self->wants_help)
        wfs_text_puts(&out, "weightfsctl " WFS_VERSION "\n");
    else if (self->command)
        add_command_help(&out, self->command);
    else
        add_overview(&out, self->commands);
    return wfs_print(&out, error);
}

int wfs_wrong_usage(const wfs_command *command, const char *message)
{
    fprintf(stderr, "weightfsctl: %s\n", message);
    if (command)
        fprintf(stderr, "Try `weightfsctl %s --help`.\n", command->name);
    else
        fputs("Try `weightfsctl --help`.\n", stderr);
    return WFS_EXIT_USAGE;
}

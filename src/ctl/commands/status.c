/* weightfsctl status: a service's counters, memory and resident copies, and the cache. */
#include <string.h>

#include "ctl/command.h"
#include "ctl/output.h"
#include "ctl/show/metrics.h"

static const char *string_at(const json_t *object, const char *key)
{
    const char *string = json_string_value(json_object_get(object, key));
    return string ? string : "";
}

static uintmax_t number_at(const json_t *object, const char *key)
{
    return (uintmax_t)json_number_value(json_object_get(object, key));
}

/* Null, and the limit of a device that has none, are not sizes. */
static wfs_size_text size_at(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    if (!json_is_number(value) || json_number_value(value) >= (double)INT64_MAX)
        return (wfs_size_text){"-"};
    return wfs_format_size(number_at(object, key));
}

static void add_mount(wfs_text *out, const json_t *status)
{
    static const char *const keys[][2] = {{"source", "source"},
                                          {"mountpoint", "mountpoint"},
                                          {"socket", "socket"},
                                          {"read path", "read_path"}};
    wfs_text_puts(out, "weightfs ");
    wfs_text_safe(out, string_at(status, "version"));
    wfs_text_printf(out, ", pid %ju\n", number_at(status, "pid"));
    for (size_t i = 0; i < sizeof(keys) / sizeof(*keys); i++) {
        if (!*string_at(status, keys[i][1]))
            continue;
        wfs_text_printf(out, "%-11s ", keys[i][0]);
        wfs_text_safe(out, string_at(status, keys[i][1]));
        wfs_text_puts(out, "\n");
    }
}

static void add_users_service(wfs_text *out, const json_t *service)
{
    if (!json_is_object(service))
        return;
    wfs_text_puts(out, "service     ");
    wfs_text_safe(out, string_at(service, "socket"));
    if (*string_at(service, "error")) {
        wfs_text_puts(out, ", whose copies cannot be listed: ");
        wfs_text_safe(out, string_at(service, "error"));
    } else if (number_at(service, "pid")) {
        wfs_text_printf(out, ", pid %ju", number_at(service, "pid"));
    } else {
        wfs_text_puts(out, ", which starts on demand");
    }
    wfs_text_puts(out, "\n");
}

static void add_traffic(wfs_text *out, const json_t *counters)
{
    wfs_text_printf(out, "reads       %ju (%s)\n", number_at(counters, "reads"),
                    size_at(counters, "read_bytes").text);
    wfs_text_printf(out,
                    "GPU copies  %ju (staged %s, of it direct %s; mapped %s, of it kernel %s)\n",
                    number_at(counters, "gpu_copies"), size_at(counters, "staged_bytes").text,
                    size_at(counters, "direct_bytes").text, size_at(counters, "mapped_bytes").text,
                    size_at(counters, "kernel_bytes").text);
}

static void add_counters(wfs_text *out, const json_t *counters)
{
    wfs_text_printf(out, "loads       %ju", number_at(counters, "loads"));
    if (number_at(counters, "loaded_bytes"))
        wfs_text_printf(out, " (%s in %.2f s)", size_at(counters, "loaded_bytes").text,
                        json_number_value(json_object_get(counters, "load_seconds")));
    wfs_text_printf(out, "\nevictions   %ju\nerrors      %ju\n", number_at(counters, "evictions"),
                    number_at(counters, "errors"));
}

static void add_devices(wfs_text *out, const json_t *devices)
{
    static const char row[] = "%10s %10s %10s %10s %10s  ";
    wfs_text_puts(out, "\n");
    wfs_text_printf(out, row, "LIMIT", "ACTIVE", "MAPPED", "HEADROOM", "STAGING");
    wfs_text_puts(out, "DEVICE\n");
    for (size_t i = 0; i < json_array_size(devices); i++) {
        const json_t *device = json_array_get(devices, i);
        wfs_text_printf(out, row, size_at(device, "limit").text, size_at(device, "active").text,
                        size_at(device, "mapped").text, size_at(device, "headroom").text,
                        size_at(device, "staging").text);
        wfs_text_safe(out, string_at(device, "device"));
        if (number_at(device, "worker"))
            wfs_text_printf(out, " (worker %ju)", number_at(device, "worker"));
        wfs_text_puts(out, "\n");
    }
}

static void add_copy(wfs_text *out, const json_t *copy)
{
    const json_t *holders = json_object_get(copy, "holders");
    wfs_text_puts(out, "  ");
    wfs_text_safe(out, string_at(copy, "checkpoint"));
    wfs_text_printf(out, ": %s on ", size_at(copy, "size").text);
    wfs_text_safe(out, string_at(copy, "device"));
    if (json_is_string(json_object_get(copy, "key"))) {
        wfs_text_puts(out, ", published as ");
        wfs_text_safe(out, string_at(copy, "key"));
    }
    if (strcmp(string_at(copy, "state"), "loading") == 0)
        wfs_text_printf(out, ", loading (%s so far)", size_at(copy, "loaded").text);
    if (json_is_true(json_object_get(copy, "kept")))
        wfs_text_puts(out, ", kept");
    else if (json_is_number(json_object_get(copy, "idle")))
        wfs_text_printf(out, ", idle for %ju s", number_at(copy, "idle"));
    for (size_t i = 0; i < json_array_size(holders); i++)
        wfs_text_printf(out, ", %spid %ju (uid %ju)", i ? "" : "held by ",
                        number_at(json_array_get(holders, i), "pid"),
                        number_at(json_array_get(holders, i), "uid"));
    wfs_text_puts(out, "\n");
    const json_t *names = json_object_get(copy, "names");
    for (size_t i = 0; i < json_array_size(names); i++) {
        if (json_equal(json_array_get(names, i), json_object_get(copy, "checkpoint")))
            continue;
        wfs_text_puts(out, "    also ");
        wfs_text_safe(out, json_string_value(json_array_get(names, i)));
        wfs_text_puts(out, "\n");
    }
}

static void add_report(wfs_text *out, const json_t *status)
{
    if (!number_at(status, "pid")) {
        wfs_text_puts(out, "No service is running at ");
        wfs_text_safe(out, string_at(status, "socket"));
        wfs_text_puts(out, ", so only a mount with a service of its own can have copies.\n");
        return;
    }
    add_mount(out, status);
    add_users_service(out, json_object_get(status, "service"));
    if (*string_at(status, "mountpoint"))
        add_traffic(out, json_object_get(status, "counters"));
    add_counters(out, json_object_get(status, "counters"));
    add_devices(out, json_object_get(status, "devices"));
    const json_t *resident = json_object_get(status, "resident");
    wfs_text_puts(out, json_array_size(resident) ? "\nResident:\n" : "\nNothing is resident.\n");
    for (size_t i = 0; i < json_array_size(resident); i++)
        add_copy(out, json_array_get(resident, i));
}

static void add_own_files(wfs_text *out, const json_t *status)
{
    const json_t *cache = json_object_get(status, "cache");
    if (number_at(cache, "files")) {
        wfs_text_printf(out, "\nThe cache of remote files holds %s of at most %s, in ",
                        size_at(cache, "size").text, size_at(cache, "limit").text);
        wfs_text_safe(out, string_at(cache, "path"));
        wfs_text_puts(out, ".\n");
    } else {
        bool is_off = json_is_number(json_object_get(cache, "limit")) && !number_at(cache, "limit");
        wfs_text_printf(out, "\nThe cache of remote files is %s.\n", is_off ? "off" : "empty");
    }
    if (*string_at(status, "log")) {
        wfs_text_puts(out, "Services that start on demand log to ");
        wfs_text_safe(out, string_at(status, "log"));
        wfs_text_puts(out, "\n");
    }
}

static int show_status(const wfs_arguments *arguments, wfs_error *error)
{
    if (arguments->json && arguments->prometheus)
        return wfs_wrong_usage(&wfs_command_status, "status takes one of --json and --prometheus");
    WFS_AUTOFREE char *answer = wfs_status_json(arguments->paths[0], error);
    if (!answer)
        return wfs_fail_with(error, error);
    WFS_AUTOPTR(json_t) status = NULL;
    json_error_t problem;
    WFS_TRY(wfs_json_load(wfs_slice_of(answer), JSON_DECODE_INT_AS_REAL, &status, &problem, error));
    if (arguments->check && !number_at(status, "pid"))
        return wfs_fail(error, ECONNREFUSED, "%s: no service is running there",
                        string_at(status, "socket"));
    WFS_AUTO(wfs_text) out = {0};
    if (arguments->json) {
        wfs_text_puts(&out, answer);
    } else if (arguments->prometheus) {
        wfs_metrics_text(&out, status);
    } else {
        add_report(&out, status);
        add_own_files(&out, status);
    }
    return wfs_print(&out, error);
}

const wfs_command wfs_command_status = {
    .name = "status",
    .words = "[PATH]",
    .least = 0,
    .most = 1,
    .expects = "one path",
    .summary = "show a service's counters, memory and resident copies, and the cache",
    .options =
        {
            {"check", "fail if no service is running"},
            {"prometheus", "print metrics in Prometheus's text format"},
            {"json", "print JSON"},
        },
    .example = "status /mnt/weights",
    .run = show_status,
};

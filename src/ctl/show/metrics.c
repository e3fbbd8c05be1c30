#include "ctl/show/metrics.h"

#include <string.h>

#include "base/size.h"
#include "ctl/output.h"

typedef struct metric {
    const char *member; /* of the JSON */
    const char *name;   /* after "weightfs_"; a counter's ends in _total */
    const char *help;
} metric;

static const metric counters[] = {
    {"reads", "reads_total", "Reads of mounted files."},
    {"read_bytes", "read_bytes_total", "Bytes that those reads gave."},
    {"gpu_copies", "gpu_copies_total", "Copies made by WFS_IOC_GPU_COPY."},
    {"staged_bytes", "staged_bytes_total", "Bytes sent to a GPU through pinned buffers."},
    {"direct_bytes", "direct_bytes_total", "Staged bytes that were read with O_DIRECT."},
    {"mapped_bytes", "mapped_bytes_total", "Bytes sent to a GPU straight from the page cache."},
    {"kernel_bytes", "kernel_bytes_total", "Mapped bytes that the copy kernel moved."},
    {"loads", "loads_total", "Resident copies that were loaded or published."},
    {"loaded_bytes", "loaded_bytes_total", "Bytes of those copies."},
    {"load_seconds", "load_seconds_total", "Time that their loads took."},
    {"evictions", "evictions_total", "Resident copies that were dropped."},
    {"errors", "errors_total", "Reads and requests that failed."},
};

static const metric of_devices[] = {
    {"limit", "memory_limit_bytes", "The most that resident copies may take."},
    {"active", "memory_active_bytes", "Memory that resident copies take."},
    {"mapped", "memory_mapped_bytes", "Pages that are registered with a GPU."},
    {"headroom", "memory_headroom_bytes", "Room for more resident copies."},
    {"staging", "memory_staging_bytes", "Pinned buffers."},
};

static const metric of_copies[] = {
    {"size", "resident_bytes", "The size of a resident copy."},
    {"holders", "resident_holders", "Leases on a resident copy."},
    {"load_seconds", "resident_load_seconds", "Time that its load took."},
};

static const metric of_cache[] = {
    {"size", "cache_bytes", "The size of the cache of remote files."},
    {"limit", "cache_limit_bytes", "The most that the cache may hold."},
    {"files", "cache_files", "Files in the cache."},
};

/* Members of the JSON that become labels. Each list ends with NULL. */
static const char *const no_labels[] = {NULL};
static const char *const device_labels[] = {"device", NULL};
static const char *const copy_labels[] = {"checkpoint", "device", "key", NULL};

/* Adds nothing unless OBJECT has a string of that NAME. The value is first made safe for a
 * terminal, which leaves no line break in it. */
static void add_label(wfs_text *labels, const json_t *object, const char *name)
{
    const char *value = json_string_value(json_object_get(object, name));
    if (!value)
        return;
    WFS_AUTO(wfs_text) safe = {0};
    wfs_text_safe(&safe, value);
    labels->failed |= safe.failed;
    wfs_text_printf(labels, "%s%s=\"", labels->length ? "," : "", name);
    for (size_t i = 0; i < safe.length; i++) {
        if (strchr("\\\"", safe.data[i]))
            wfs_text_puts(labels, "\\");
        wfs_text_add(labels, &safe.data[i], 1);
    }
    wfs_text_puts(labels, "\"");
}

/* Adds the value in ROW to that in SERIES which has its labels. Containers may each have a model
 * at one path, and a scrape must not have a series twice. False if memory runs out. */
static bool add_row(json_t *series, const json_t *status, const json_t *row,
                    const char *const *label_names, const char *member)
{
    const json_t *value = json_object_get(row, member);
    if (!value || json_is_null(value))
        return true;
    WFS_AUTO(wfs_text) labels = {0};
    /* So that the metrics of several mounts can lie side by side. */
    add_label(&labels, status, "mountpoint");
    for (; *label_names; label_names++)
        add_label(&labels, row, *label_names);
    const char *key = labels.data ? labels.data : "";
    double sum = json_is_array(value) ? (double)json_array_size(value) : json_number_value(value);
    sum += json_number_value(json_object_get(series, key));
    return !labels.failed && json_object_set_new(series, key, json_real(sum)) == 0;
}

/* ROWS is one object, or an array of them. A value that is not known has no series. */
static void add_metric(wfs_text *out, const json_t *status, const json_t *rows,
                       const char *const *label_names, const metric *m)
{
    WFS_AUTOPTR(json_t) series = json_object();
    out->failed |= !series || !add_row(series, status, rows, label_names, m->member);
    for (size_t i = 0; i < json_array_size(rows); i++)
        out->failed |= !add_row(series, status, json_array_get(rows, i), label_names, m->member);
    if (!json_object_size(series))
        return;
    wfs_text_printf(out, "# HELP weightfs_%s %s\n# TYPE weightfs_%s %s\n", m->name, m->help,
                    m->name, wfs_has_suffix(m->name, "_total") ? "counter" : "gauge");
    const char *labels;
    json_t *value;
    json_object_foreach(series, labels, value)
    {
        wfs_text_printf(out, "weightfs_%s", m->name);
        if (*labels)
            wfs_text_printf(out, "{%s}", labels);
        wfs_text_printf(out, " %.15g\n", json_number_value(value));
    }
}

static void add_health(wfs_text *out, const json_t *status)
{
    static const char *const version_label[] = {"version", NULL};
    bool is_running = json_is_number(json_object_get(status, "pid"));
    bool is_cut_off = json_is_string(json_object_get(json_object_get(status, "service"), "error"));
    WFS_AUTOPTR(json_t) row = json_pack("{s:i, s:i, s:O?}", "up", is_running && !is_cut_off, "one",
                                        1, "version", json_object_get(status, "version"));
    out->failed |= !row;
    add_metric(out, status, row, no_labels, &(metric){"up", "up", "Whether the service answers."});
    if (is_running)
        add_metric(out, status, row, version_label,
                   &(metric){"one", "build_info", "The release that answers."});
}

void wfs_metrics_text(wfs_text *out, const json_t *status)
{
    add_health(out, status);
    for (size_t i = 0; i < WFS_COUNT(counters); i++)
        add_metric(out, status, json_object_get(status, "counters"), no_labels, &counters[i]);
    for (size_t i = 0; i < WFS_COUNT(of_devices); i++)
        add_metric(out, status, json_object_get(status, "devices"), device_labels, &of_devices[i]);
    for (size_t i = 0; i < WFS_COUNT(of_copies); i++)
        add_metric(out, status, json_object_get(status, "resident"), copy_labels, &of_copies[i]);
    for (size_t i = 0; i < WFS_COUNT(of_cache); i++)
        add_metric(out, status, json_object_get(status, "cache"), no_labels, &of_cache[i]);
}

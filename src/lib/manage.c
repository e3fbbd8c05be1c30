/* wfs_evict and wfs_status_json, which go to PATH's mount or else to the user's service. */
#include <weightfs/resident.h>

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "backend/cuda/gpu.h"
#include "base/json.h"
#include "base/log.h"
#include "base/path.h"
#include "format/files/file_name.h"
#include "format/io/json_scan.h"
#include "lib/checkpoint.h"
#include "lib/mount.h"
#include "lib/waiting.h"
#include "service/client/client.h"
#include "source/http/url.h"
#include "source/stores/remote_store.h"

/* Any descriptor of the mount will do for a request that concerns all of it. */
static int open_anywhere(const char *path, wfs_error *error)
{
    struct stat status;
    if (!path || wfs_is_url(path))
        return -ENOTTY;
    WFS_AUTOFREE char *cached = wfs_hub_find(path);
    path = cached ? cached : path;
    if (stat(path, &status) < 0)
        return wfs_fail(error, errno, "%s: %m", path);
    return wfs_mount_open(path, error);
}

/* With neither LAYOUT nor WFS_IOC_EVICT_ALL, gives ENOENT if no copy has the name. */
static int evict_from_service(struct wfs_ioc_evict *evict, const char *name,
                              const wfs_layout *layout, wfs_error *error)
{
    bool by_name = !layout && !(evict->header.flags & WFS_IOC_EVICT_ALL);
    wfs_service_request request = {.ask = WFS_ASK_EVICT,
                                   .flags = evict->header.flags | (by_name ? WFS_ASK_BY_NAME : 0),
                                   .device = evict->device};
    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    WFS_TRY(wfs_request_set_path(&request, name, error));
    int result = wfs_service_ask(&(wfs_question){&request, layout}, &answer, error);
    evict->freed = answer.report.size;
    return result == 0 && by_name && answer.socket < 0 ? -ENOENT : result;
}

static int evict_all(const char *path, struct wfs_ioc_evict *evict, wfs_error *error)
{
    WFS_AUTOCLOSE int fd = open_anywhere(path, error);
    int result = fd < 0 ? fd : wfs_mount_ask(fd, path, WFS_IOC_EVICT, &evict->header, error);
    return result == -ENOTTY ? evict_from_service(evict, "", NULL, error) : result;
}

static int evict_checkpoint(const char *path, struct wfs_ioc_evict *evict, wfs_error *error)
{
    WFS_AUTO(wfs_location) location = WFS_NO_LOCATION;
    WFS_TRY(wfs_location_find(&location, path, error));
    if (location.fd >= 0) {
        evict->header.version = location.info.header.version;
        return wfs_mount_ask(location.fd, path, WFS_IOC_EVICT, &evict->header, error);
    }
    /* A layout could not be sent without fetching its files. */
    if (location.path[0] != '/') {
        int result = evict_from_service(evict, location.path, NULL, error);
        return result == -ENOENT ? 0 : result;
    }
    WFS_AUTOPTR(wfs_manifest) manifest = wfs_fileset_parse(location.fileset, error);
    if (!manifest)
        return -error->code;
    WFS_AUTO(wfs_layout) layout = {0};
    WFS_TRY(wfs_manifest_whole(manifest, &layout, error));
    return evict_from_service(evict, location.path, &layout, error);
}

/* A damaged checkpoint in a mount is a directory that cannot be opened. */
static bool opens_as_directory(const char *path)
{
    WFS_AUTOCLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fd >= 0;
}

/* Turns the name of an index or a shard into its checkpoint's. */
static void name_the_whole(char *name)
{
    char whole[NAME_MAX + 1];
    if (strlen(name) <= NAME_MAX &&
        (wfs_index_name(name, whole) || wfs_shard_name(name, &(wfs_numbering){0}, whole)))
        memcpy(name, whole, strlen(whole) + 1);
}

/* Splits PATH into the real path of the last directory on it that opens, and the name that a
 * checkpoint at PATH had below that. */
static char *split_at_existing(const char *path, char rest[PATH_MAX])
{
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    if (!length || length >= PATH_MAX - NAME_MAX)
        return NULL;
    for (size_t cut = length + 1; cut-- > 0;) {
        if (cut > 0 && cut < length && path[cut - 1] != '/')
            continue;
        WFS_AUTOFREE char *front = cut ? strndup(path, cut) : strdup(".");
        if (front && opens_as_directory(front)) {
            snprintf(rest, PATH_MAX, "%.*s", (int)(length - cut), path + cut);
            name_the_whole(basename(rest));
            return realpath(front, NULL);
        }
    }
    return NULL;
}

static int evict_by_url(const char *url, struct wfs_ioc_evict *evict, wfs_error *error)
{
    WFS_AUTOFREE char *name = wfs_url_public(url);
    if (!name)
        return wfs_fail_memory(error);
    if (wfs_has_suffix(name, "/"))
        name[strlen(name) - 1] = '\0';
    name_the_whole(basename(name));
    return evict_from_service(evict, name, NULL, error);
}

static int evict_by_name(const char *path, struct wfs_ioc_evict *evict, wfs_error *error)
{
    struct wfs_ioc_evict_name named = {
        .evict = {.header.flags = evict->header.flags, .device = evict->device}};
    WFS_AUTOFREE char *directory = split_at_existing(path, named.name);
    if (!directory)
        return -ENOENT;
    WFS_AUTOCLOSE int fd = wfs_mount_open(directory, error);
    int result =
        fd < 0 ? fd : wfs_mount_ask(fd, path, WFS_IOC_EVICT_NAME, &named.evict.header, error);
    evict->freed = named.evict.freed;
    if (result != -ENOTTY)
        return result;
    WFS_AUTOFREE char *name =
        named.name[0] ? wfs_path_join(directory, named.name) : strdup(directory);
    return name ? evict_from_service(evict, name, NULL, error) : wfs_fail_memory(error);
}

/* A checkpoint that is gone, damaged or out of reach may have left copies. If it has not, its fault
 * is the news. */
static int evict_at(const char *path, struct wfs_ioc_evict *evict, wfs_error *error)
{
    int result = evict_checkpoint(path, evict, error);
    bool is_lost = result == -ENOENT || result == -EIO || result == -ESTALE;
    if (wfs_is_url(path))
        is_lost = result < 0 && result != -EBUSY && result != -ECANCELED;
    if (!is_lost)
        return result;
    wfs_error second;
    int again =
        wfs_is_url(path) ? evict_by_url(path, evict, &second) : evict_by_name(path, evict, &second);
    if (again == -EBUSY)
        return wfs_fail_with(error, &second);
    return again == 0 ? 0 : result;
}

int wfs_evict(const char *path, const char *device, unsigned flags, uint64_t *freed,
              wfs_error *error)
{
    wfs_error unwanted;
    error = error ? error : &unwanted;
    if (flags & ~(WFS_EVICT_ALL | WFS_EVICT_SPARE_KEPT))
        return wfs_fail(error, EINVAL, "wfs_evict: unknown flags %#x", flags);
    if (!path && !(flags & WFS_EVICT_ALL))
        return wfs_fail(error, EINVAL, "give the path of a checkpoint to evict, or ask for all");
    WFS_WAITING(waiting, NULL);
    struct wfs_ioc_evict evict = {
        .header.flags = (flags & WFS_EVICT_ALL ? WFS_IOC_EVICT_ALL : 0) |
                        (flags & WFS_EVICT_SPARE_KEPT ? WFS_IOC_EVICT_SPARE_KEPT : 0)};
    if (device)
        WFS_TRY(wfs_device_parse(device, &evict.device, error));
    int result =
        flags & WFS_EVICT_ALL ? evict_all(path, &evict, error) : evict_at(path, &evict, error);
    if (freed)
        *freed = evict.freed;
    return result;
}

static int describe_service(wfs_text *json, wfs_error *error)
{
    WFS_AUTO(wfs_answer) answer = WFS_NO_ANSWER;
    wfs_service_request request = {.ask = WFS_ASK_STATUS};
    WFS_TRY(wfs_service_ask(&(wfs_question){&request}, &answer, error));
    if (answer.socket >= 0)
        return wfs_answer_read(&answer, json, error);
    wfs_json none = {json};
    wfs_json_object(&none, NULL);
    wfs_json_string(&none, "version", WFS_VERSION);
    wfs_json_null(&none, "pid");
    wfs_json_null(&none, "source");
    wfs_json_null(&none, "mountpoint");
    wfs_json_string(&none, "socket", answer.address);
    wfs_json_null(&none, "service");
    wfs_json_null(&none, "read_path");
    wfs_json_object(&none, "counters");
    wfs_json_end(&none);
    wfs_json_array(&none, "devices");
    wfs_json_end(&none);
    wfs_json_array(&none, "resident");
    wfs_json_end(&none);
    wfs_json_finish(&none);
    return json->failed ? wfs_fail_memory(error) : 0;
}

/* Writes the service's ANSWER with two more members. The cache is the caller's own, whatever
 * service has answered, and the log outlasts its service. */
static int complete(wfs_text *out, const char *answer, wfs_error *error)
{
    WFS_AUTOPTR(json_t) status = NULL;
    json_error_t problem;
    WFS_TRY(wfs_json_load(wfs_slice_of(answer), JSON_DECODE_INT_AS_REAL, &status, &problem, error));
    if (!json_is_object(status))
        return wfs_fail(error, EPROTO, "the status cannot be read: %s", problem.text);
    const json_t *service = json_object_get(status, "service");
    const char *socket =
        json_string_value(json_object_get(json_is_object(service) ? service : status, "socket"));
    WFS_AUTOFREE char *log = wfs_format("%s" WFS_LOG_SUFFIX, socket ? socket : "");
    if (!log)
        return wfs_fail_memory(error);
    wfs_remote_settings settings;
    WFS_TRY(wfs_remote_settings_read(&settings, error));
    wfs_cache_usage usage = wfs_cache_measure(settings.cache_limit);
    WFS_AUTOFREE char *path = wfs_cache_path();

    wfs_text_printf(out, "%.*s, \"log\": ", (int)(strrchr(answer, '}') - answer), answer);
    wfs_json_string(&(wfs_json){out}, NULL, wfs_log_exists(log) ? log : NULL);
    wfs_text_puts(out, ", \"cache\": ");
    wfs_json json = {out};
    wfs_json_object(&json, NULL);
    wfs_json_string(&json, "path", path);
    wfs_json_number(&json, "size", usage.bytes);
    wfs_json_number(&json, "files", usage.files);
    wfs_json_number_or_null(&json, "limit", usage.limit, usage.limit != WFS_CACHE_LIMIT_AUTO);
    wfs_json_end(&json);
    wfs_text_puts(out, "}\n");
    return out->failed ? wfs_fail_memory(error) : 0;
}

char *wfs_status_json(const char *path, wfs_error *error)
{
    WFS_AUTO(wfs_text) json = {0};
    WFS_AUTOCLOSE int fd = open_anywhere(path, error);
    int result = fd < 0 ? fd : wfs_mount_describe(fd, path, WFS_DESCRIBE_STATUS, 0, &json, error);
    if (result == -ENOTTY)
        result = describe_service(&json, error);
    WFS_AUTO(wfs_text) whole = {0};
    return result < 0 || complete(&whole, json.data, error) < 0 ? NULL : wfs_text_take(&whole);
}

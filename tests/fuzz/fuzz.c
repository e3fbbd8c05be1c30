#include "fuzz.h"

#include <err.h>
#include <fcntl.h>
#include <ftw.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/cleanup.h"

void require(int condition, const char *what)
{
    if (!condition) {
        warnx("a promise is broken: %s", what);
        abort();
    }
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    return remove(path);
}

static void remove_scratch(void)
{
    nftw(scratch_directory(), remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_directory(void)
{
    static char path[PATH_MAX / 2];
    if (!*path) {
        const char *base = getenv("TMPDIR");
        snprintf(path, sizeof(path), "%s/weightfs-fuzz-XXXXXX", base ? base : "/tmp");
        if (!mkdtemp(path))
            err(1, "%s", path);
        atexit(remove_scratch);
    }
    return path;
}

const char *scratch_write(const char *name, const void *data, size_t size)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", scratch_directory(), name);
    for (char *slash = path + strlen(scratch_directory()); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0755);
        *slash = '/';
    }
    WFS_AUTOCLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (fd < 0 || write(fd, data, size) != (ssize_t)size)
        err(1, "%s", path);
    return path;
}

const char *scratch_write_model(const char *name)
{
    static const char header[] =
        "{\"a\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[0,8]},"
        "\"b\":{\"dtype\":\"U8\",\"shape\":[5000],\"data_offsets\":[8,5008]}}";
    char file[8 + sizeof(header) - 1 + 5008] = {sizeof(header) - 1};
    memcpy(file + 8, header, sizeof(header) - 1);
    return scratch_write(name, file, sizeof(file));
}

void require_message(const char *message, size_t capacity)
{
    size_t length = strnlen(message, capacity);
    require(length > 0 && length < capacity, "a failure has a message");
    for (const unsigned char *c = (const unsigned char *)message; *c; c++)
        require(*c >= ' ' && *c != 0x7f && !(*c == 0xc2 && c[1] < 0xa0),
                "a message has no control character");
    json_t *text = json_string(message);
    require(text != NULL, "a message is UTF-8");
    json_decref(text);
}

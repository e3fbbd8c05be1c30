#include "format/files/missing.h"

#include "base/cleanup.h"
#include "base/text.h"

/* Bytes of names that leave a message room for a path. */
#define ROOM 640
#define DIGITS "0123456789"

static int compare_names(const void *a, const void *b)
{
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

/* Writes "model-N-of-00163.bin for N = 3-5, 7" if the names differ in just one number. */
static bool add_by_number(wfs_text *out, char *const *names, size_t count)
{
    size_t start = 0;
    while (names[0][start] && names[0][start] == names[count - 1][start])
        start++;
    while (start && strchr(DIGITS, names[0][start - 1]))
        start--;
    const char *rest = names[0] + start + strspn(names[0] + start, DIGITS);
    for (size_t i = 0; i < count; i++) {
        size_t digits = strncmp(names[i], names[0], start) ? 0 : strspn(names[i] + start, DIGITS);
        if (!digits || strcmp(names[i] + start + digits, rest) != 0)
            return false;
    }
    wfs_text_reset(out);
    wfs_text_printf(out, "%.*sN%s for N = ", (int)start, names[0], rest);
    for (size_t first = 0, end; first < count; first = end) {
        unsigned long long number = strtoull(names[first] + start, NULL, 10);
        for (end = first + 1;
             end < count && strtoull(names[end] + start, NULL, 10) == number + (end - first);)
            end++;
        wfs_text_printf(out, "%s%llu", first ? ", " : "", number);
        if (end > first + 1)
            wfs_text_printf(out, "-%llu", number + (end - first - 1));
    }
    return true;
}

int wfs_missing_report(wfs_index *missing, const char *path, wfs_error *error)
{
    char **names = missing->shards;
    size_t count = missing->shard_count;
    int directory = (int)(strrchr(path, '/') - path);
    if (count == 0)
        return 0;
    if (count == 1)
        return wfs_fail(error, EIO, "%.*s/%s: this shard is missing; download it again", directory,
                        path, names[0]);
    qsort(names, count, sizeof(char *), compare_names);
    WFS_AUTO(wfs_text) list = {0};
    for (size_t i = 0; i < count; i++)
        wfs_text_printf(&list, "%s%s", i ? ", " : "", names[i]);
    if (list.length > ROOM)
        add_by_number(&list, names, count);
    if (list.failed)
        return wfs_fail_memory(error);
    return wfs_fail(error, EIO, "%s: %zu shards are missing; download them again: %s", path, count,
                    list.data);
}

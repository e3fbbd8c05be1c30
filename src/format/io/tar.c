/* ustar, with the long names and large sizes of PAX and of GNU tar. */
#include "format/io/tar.h"

#include <stdio.h>

#include "base/path.h"
#include "format/io/stream.h"

#define BLOCK 512
#define POSIX_MAGIC "ustar"

/* The types of a member. */
#define REGULAR '0'
#define OLD_REGULAR '\0'
#define HARD_LINK '1'
#define SYMBOLIC_LINK '2'
#define PAX_RECORDS 'x'
#define GNU_LONG_TARGET 'K'
#define GNU_LONG_NAME 'L'
#define GNU_SPARSE 'S'

/* A distributed checkpoint has two files for each rank. */
#define MAX_HEADERS 200000
/* Of PAX's records or a long name. */
#define MAX_EXTENSION (64 * WFS_KIB)
#define MAX_NAME 1024

typedef struct header {
    char name[100];
    char mode_and_owners[24];
    char size[12];
    char mtime_and_checksum[20];
    char type;
    char link[100];
    char magic[6]; /* GNU's has a space for the NUL, and no prefix */
    char version_names_and_device[82];
    char prefix[155];
    char padding[12];
} header;

/* What extensions say of the next member. */
typedef struct overrides {
    char name[MAX_NAME + 1];
    char target[MAX_NAME + 1]; /* of a link */
    bool has_size;
    uint64_t size;
    bool is_sparse;
} overrides;

static bool is_header(const void *block)
{
    _Static_assert(sizeof(header) == BLOCK, "a header is a block");
    return memcmp((const char *)block + offsetof(header, magic), POSIX_MAGIC,
                  strlen(POSIX_MAGIC)) == 0;
}

bool wfs_is_tar(const wfs_head *head)
{
    return head->length >= BLOCK && is_header(head->bytes);
}

/* In octal digits, or from 8 GiB on in binary, behind a high bit. */
static uint64_t size_of(const header *h)
{
    if (h->size[0] & 0x80)
        return wfs_number_at(h->size + sizeof(h->size) - sizeof(uint64_t), sizeof(uint64_t), true);
    char digits[sizeof(h->size) + 1] = "";
    return strtoull(memcpy(digits, h->size, sizeof(h->size)), NULL, 8);
}

static bool set_name(char to[MAX_NAME + 1], const char *name)
{
    return snprintf(to, MAX_NAME + 1, "%s", name) <= MAX_NAME;
}

/* Each is "LENGTH KEY=VALUE\n", and its length counts all of that. TEXT ends in a NUL. */
static bool read_records(char *text, size_t size, overrides *next)
{
    for (size_t at = 0, length; at < size; at += length) {
        char *key;
        length = strtoull(text + at, &key, 10);
        if (length > size - at || *key != ' ' || ++key >= text + at + length)
            return false;
        text[at + length - 1] = '\0';
        wfs_slice record = wfs_slice_of(key);
        if (wfs_slice_starts(record, "path=") && !set_name(next->name, key + strlen("path=")))
            return false;
        if (wfs_slice_starts(record, "linkpath=") &&
            !set_name(next->target, key + strlen("linkpath=")))
            return false;
        if (wfs_slice_starts(record, "size=")) {
            next->has_size = true;
            next->size = strtoull(key + strlen("size="), NULL, 10);
        }
        next->is_sparse |= wfs_slice_starts(record, "GNU.sparse.");
    }
    return true;
}

static int read_extension(const wfs_builder *builder, char type, wfs_extent data, overrides *next,
                          wfs_error *error)
{
    if (data.size <= MAX_EXTENSION) {
        WFS_AUTOFREE char *text = calloc(1, data.size + 1);
        if (!text)
            return wfs_fail_memory(error);
        WFS_TRY(wfs_source_read(builder->source, data.file_offset, text, data.size, error));
        if (type == GNU_LONG_NAME && set_name(next->name, text))
            return 0;
        if (type == GNU_LONG_TARGET && set_name(next->target, text))
            return 0;
        if (type == PAX_RECORDS && read_records(text, data.size, next))
            return 0;
    }
    return wfs_builder_fail(builder, error,
                            "the tar's extended header at byte %ju is damaged, or over the limit "
                            "of %s, or of %d bytes for a name",
                            (uintmax_t)data.file_offset, WFS_SIZE(MAX_EXTENSION), MAX_NAME);
}

static int add_hard_link(wfs_archive *tar, const wfs_builder *builder, const header *h,
                         overrides *next, wfs_error *error)
{
    if (!next->target[0])
        snprintf(next->target, sizeof(next->target), "%.*s", (int)sizeof(h->link), h->link);
    const wfs_member *target =
        wfs_archive_find(tar, "", wfs_path_undotted(wfs_slice_of(next->target)));
    if (!target)
        return wfs_builder_fail(builder, error,
                                "its member %s is a link to %s, which is no earlier file in it",
                                next->name, next->target);
    return wfs_archive_add(tar, wfs_path_undotted(wfs_slice_of(next->name)), target->extent, error);
}

static int add_member(wfs_archive *tar, const wfs_builder *builder, const header *h,
                      overrides *next, wfs_extent data, wfs_error *error)
{
    int prefix = h->magic[strlen(POSIX_MAGIC)] ? 0 : (int)strnlen(h->prefix, sizeof(h->prefix));
    if (!next->name[0])
        snprintf(next->name, sizeof(next->name), "%.*s%s%.*s", prefix, h->prefix, prefix ? "/" : "",
                 (int)sizeof(h->name), h->name);
    wfs_slice name = wfs_path_undotted(wfs_slice_of(next->name));
    if (h->type == REGULAR || h->type == OLD_REGULAR)
        return wfs_archive_add(tar, name, data, error);
    if (h->type == HARD_LINK)
        return add_hard_link(tar, builder, h, next, error);
    if (h->type == SYMBOLIC_LINK && wfs_archive_find(tar, "", name))
        return wfs_builder_fail(
            builder, error,
            "its member %s is a file and then a symbolic link; unpack it with `tar -xf`",
            next->name);
    return 0;
}

int wfs_tar_read(wfs_archive *tar, const wfs_builder *builder, wfs_error *error)
{
    static const header end;
    uint64_t size = wfs_source_size(builder->source);
    overrides next = {0};
    for (uint64_t at = 0, seen = 0; at != size; seen++) {
        header h;
        if (seen == MAX_HEADERS)
            return wfs_builder_fail(builder, error, "more tar headers than the limit of %d",
                                    MAX_HEADERS);
        if (!wfs_within(at, BLOCK, size))
            return wfs_builder_truncated(builder, at + BLOCK, error);
        WFS_TRY(wfs_source_read(builder->source, at, &h, BLOCK, error));
        if (memcmp(&h, &end, BLOCK) == 0)
            break;
        if (!is_header(&h))
            return wfs_builder_fail(builder, error, "the tar's header at byte %ju is damaged",
                                    (uintmax_t)at);
        if (h.type == GNU_SPARSE || next.is_sparse)
            return wfs_builder_fail(builder, error,
                                    "a tar of sparse files, which weightfs does not read; unpack "
                                    "it with `tar -xf`");
        wfs_extent data = {at + BLOCK, next.has_size ? next.size : size_of(&h)};
        if (!wfs_within(data.file_offset, data.size, size))
            return wfs_builder_truncated(builder, at + BLOCK + wfs_min(data.size, INT64_MAX),
                                         error);
        at = data.file_offset + wfs_round_up(data.size, BLOCK);
        if (h.type == PAX_RECORDS || h.type == GNU_LONG_NAME || h.type == GNU_LONG_TARGET) {
            WFS_TRY(read_extension(builder, h.type, data, &next, error));
            continue;
        }
        WFS_TRY(add_member(tar, builder, &h, &next, data, error));
        next = (overrides){0};
    }
    return 0;
}

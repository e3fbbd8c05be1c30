#include "format/io/head.h"

#include <string.h>

#include "base/size.h"

int wfs_head_read(wfs_source *source, wfs_head *head, wfs_error *error)
{
    head->length = wfs_min(wfs_source_size(source), sizeof(head->bytes));
    return wfs_source_read(source, 0, head->bytes, head->length, error);
}

bool wfs_head_starts(const wfs_head *head, const char *magic, size_t length)
{
    return head->length >= length && memcmp(head->bytes, magic, length) == 0;
}

bool wfs_head_has(const wfs_head *head, const char *text)
{
    return memmem(head->bytes, head->length, text, strlen(text)) != NULL;
}

static bool opens_with(const wfs_head *head, const char *text)
{
    size_t at = 0;
    while (at < head->length && head->bytes[at] && strchr(" \t\r\n\xef\xbb\xbf", head->bytes[at]))
        at++;
    return head->length - at >= strlen(text) &&
           strncasecmp((const char *)head->bytes + at, text, strlen(text)) == 0;
}

static bool is_zero(const wfs_head *head, size_t from, size_t to)
{
    for (size_t at = from; at < wfs_min(to, head->length); at++)
        if (head->bytes[at])
            return false;
    return true;
}

bool wfs_head_is_blank(const wfs_head *head)
{
    return is_zero(head, 0, 64);
}

const char *wfs_head_diagnose(const wfs_head *head)
{
    if (opens_with(head, "version https://git-lfs"))
        return "a Git LFS pointer, not the weights themselves; run `git lfs pull`";
    if (opens_with(head, "<!doctype html") || opens_with(head, "<html") ||
        opens_with(head, "<head"))
        return "an HTML page, which looks like a failed download; download it again";
    if (head->length == 0)
        return "an empty file, which looks like a failed download; download it again";
    if (wfs_head_is_blank(head))
        return "its header is all zeros, which looks like a failed download; download it again";
    return NULL;
}

#include "source/stores/secret.h"

#include <ctype.h>
#include <fcntl.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/size.h"
#include "source/stores/files.h"

#define LARGEST_FILE WFS_MIB
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

int wfs_read_small_file(const char *path, wfs_text *text, wfs_error *error)
{
    WFS_AUTOCLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return wfs_fail(error, errno, "%s: %m", path);
    char buffer[4096];
    for (ssize_t length; (length = TEMP_FAILURE_RETRY(read(fd, buffer, sizeof(buffer))));) {
        if (length < 0)
            return wfs_fail(error, errno, "%s: %m", path);
        size_t skipped = 0;
        if (!text->length && length >= 3 && memcmp(buffer, BYTE_ORDER_MARK, 3) == 0)
            skipped = 3;
        if (memchr(buffer, '\0', (size_t)length))
            return wfs_fail(error, EINVAL, "%s: is not UTF-8 text", path);
        wfs_text_add(text, buffer + skipped, (size_t)length - skipped);
        if (text->failed)
            return wfs_fail_memory(error);
        if (text->length > LARGEST_FILE)
            return wfs_fail(error, EFBIG, "%s: is larger than the limit of %s", path,
                            WFS_SIZE(LARGEST_FILE));
    }
    return wfs_text_extend(text, 0) ? 0 : wfs_fail_memory(error);
}

char *wfs_trim(char *text)
{
    for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);)
        text[--length] = '\0';
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

int wfs_read_token(const char *value, const char *path, char **token, wfs_error *error)
{
    WFS_AUTO(wfs_text) text = {0};
    if (value)
        wfs_text_puts(&text, value);
    else
        WFS_TRY(wfs_read_small_file(path, &text, error));
    if (text.failed || !text.data)
        return wfs_fail_memory(error);
    const char *trimmed = wfs_trim(text.data);
    if (!wfs_is_header_value(trimmed))
        return wfs_fail(error, EINVAL, "%s: a token is one line of text", path);
    *token = strdup(trimmed);
    return *token ? 0 : wfs_fail_memory(error);
}

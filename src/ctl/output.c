#include "ctl/output.h"

#include <stdio.h>
#include <string.h>

/* With its figures, the bar fits a terminal of 80 columns. */
#define BAR_WIDTH 40
#define ERASE_LINE "\r\033[K"

int wfs_print(wfs_text *text, wfs_error *error)
{
    if (text->failed)
        return wfs_fail_memory(error);
    if ((text->length && fwrite(text->data, text->length, 1, stdout) != 1) || fflush(stdout) != 0)
        return wfs_fail(error, errno, "cannot write the output: %m");
    wfs_text_reset(text);
    return 0;
}

void wfs_print_omissions(const wfs_checkpoint *checkpoint)
{
    const char *warning;
    for (size_t i = 0; (warning = wfs_checkpoint_omission(checkpoint, i)); i++)
        fprintf(stderr, "weightfsctl: warning: %s\n", warning);
}

void wfs_text_safe(wfs_text *text, const char *string)
{
    if (string)
        wfs_text_printable(text, string, strlen(string));
}

json_t *wfs_described(const char *description, const char *key)
{
    char start[64];
    int length = snprintf(start, sizeof(start), "\n  \"%s\": ", key);
    const char *member = strstr(description, start);
    return member ? json_loads(member + length, JSON_DISABLE_EOF_CHECK | JSON_DECODE_ANY, NULL)
                  : NULL;
}

void wfs_json_tensor_type(wfs_json *json, const wfs_tensor *tensor)
{
    wfs_json_string(json, "dtype", tensor->dtype);
    wfs_json_numbers(json, "shape", tensor->shape, tensor->rank);
}

void wfs_json_tensor(wfs_json *json, const wfs_tensor *tensor)
{
    wfs_json_object(json, NULL);
    wfs_json_bytes(json, "name", tensor->name, tensor->name_length);
    wfs_json_tensor_type(json, tensor);
}

int wfs_bar_draw(void *bar, uint64_t done, uint64_t total)
{
    if (!total || !isatty(STDERR_FILENO))
        return 0;
    double part = done < total ? (double)done / (double)total : 1;
    char cells[BAR_WIDTH + 1] = "";
    memset(cells, '#', (size_t)(part * BAR_WIDTH));
    fprintf(stderr, ERASE_LINE "[%-*s] %3d%%  %s of %s", BAR_WIDTH, cells, (int)(part * 100),
            WFS_SIZE(done), WFS_SIZE(total));
    ((wfs_bar *)bar)->drawn = true;
    return 0;
}

void wfs_bar_clear(wfs_bar *bar)
{
    if (bar->drawn)
        fputs(ERASE_LINE, stderr);
    bar->drawn = false;
}

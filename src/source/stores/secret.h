/* Tokens and small files of settings. No message shows what they hold. */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* Sets TEXT to the file's content, of at most 1 MiB, without a byte order mark. */
int wfs_read_small_file(const char *path, wfs_text *text, wfs_error *error);
/* Cuts the white space from TEXT's end, and returns where the rest starts. */
char *wfs_trim(char *text);
/* Sets *TOKEN, which the caller frees, to VALUE, or if that is NULL to what the file PATH holds.
 * It is trimmed, and can stand in a header. With VALUE, PATH only says where that came from. */
int wfs_read_token(const char *value, const char *path, char **token, wfs_error *error);

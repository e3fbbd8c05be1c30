/* What a checkpoint says of itself: what is odd about it, and which tensors it lacks. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "format/builder.h"

#define MAX_WARNINGS 100
/* Enough to name the tensors of any model that was saved without its data. */
#define MAX_OMISSIONS 1000
/* Bytes of names in one message, which leaves room for a path and a reason. */
#define NAMES_IN_A_MESSAGE 400

typedef struct message_list {
    char ***messages;
    size_t *count;
    size_t limit;
} message_list;

static bool note(wfs_pool *pool, message_list list, const char *message)
{
    if (*list.count > list.limit)
        return true;
    wfs_error warning;
    wfs_error_set(&warning, 0, "%s",
                  *list.count < list.limit ? message : "further warnings are left out");
    for (size_t i = 0; i < *list.count; i++)
        if (strcmp((*list.messages)[i], warning.message) == 0)
            return true;
    char *copy = wfs_pool_string(pool, warning.message);
    return copy && WFS_APPEND(*list.messages, *list.count, copy);
}

static message_list warnings_of(wfs_manifest *manifest)
{
    return (message_list){&manifest->warnings, &manifest->warning_count,
                          MAX_WARNINGS + manifest->omission_count};
}

#define FORMAT_INTO(text, format)                                                                  \
    ({                                                                                             \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        if (vasprintf(&(text), format, arguments) < 0)                                             \
            (text) = NULL;                                                                         \
        va_end(arguments);                                                                         \
    })

void wfs_manifest_warn(wfs_manifest *manifest, const char *format, ...)
{
    WFS_AUTOFREE char *message = NULL;
    FORMAT_INTO(message, format);
    if (message)
        note(&manifest->pool, warnings_of(manifest), message);
}

int wfs_manifest_omit(wfs_manifest *manifest, wfs_error *error, const char *format, ...)
{
    WFS_AUTOFREE char *message = NULL;
    FORMAT_INTO(message, format);
    size_t before = manifest->omission_count;
    message_list omissions = {&manifest->omissions, &manifest->omission_count, MAX_OMISSIONS};
    if (!message || !note(&manifest->pool, omissions, message) ||
        (manifest->omission_count > before &&
         !note(&manifest->pool, warnings_of(manifest), manifest->omissions[before])))
        return wfs_fail_memory(error);
    return 0;
}

static int tell_names(wfs_builder *builder, wfs_error *error)
{
    wfs_left_out *left = &builder->left_out;
    if (left->reason.failed || left->names.failed)
        return wfs_fail_memory(error);
    if (left->names.length)
        WFS_TRY(wfs_builder_omit(builder, error, "%s: %s", left->reason.data, left->names.data));
    wfs_text_reset(&left->names);
    return 0;
}

int wfs_builder_tell_left_out(wfs_builder *builder, wfs_error *error)
{
    size_t unnamed = builder->left_out.unnamed;
    builder->left_out.unnamed = 0;
    WFS_TRY(tell_names(builder, error));
    if (!unnamed)
        return 0;
    return wfs_builder_omit(builder, error, "the same goes for %zu more tensors", unnamed);
}

int wfs_builder_fall_short(wfs_builder *builder, wfs_slice name, const char *what, wfs_error *error)
{
    wfs_left_out *left = &builder->left_out;
    if (!left->reason.length || strcmp(left->reason.data, what) != 0 ||
        left->names.length + name.length > NAMES_IN_A_MESSAGE) {
        WFS_TRY(tell_names(builder, error));
        wfs_text_reset(&left->reason);
        wfs_text_puts(&left->reason, what);
    }
    if (builder->manifest->omission_count >= MAX_OMISSIONS - MAX_WARNINGS) {
        left->unnamed++;
        return 0;
    }
    wfs_text_puts(&left->names, left->names.length ? ", " : "");
    wfs_text_printable(&left->names, name.bytes, wfs_min(name.length, NAMES_IN_A_MESSAGE));
    wfs_text_puts(&left->names, name.length ? "" : "\"\"");
    return 0;
}

int wfs_builder_leave_out(wfs_builder *builder, wfs_slice name, wfs_error *error,
                          const char *reason, ...)
{
    WFS_AUTOFREE char *why = NULL;
    FORMAT_INTO(why, reason);
    WFS_AUTOFREE char *what = why ? wfs_format("left out, since %s", why) : NULL;
    if (!what)
        return wfs_fail_memory(error);
    return wfs_builder_fall_short(builder, name, what, error);
}

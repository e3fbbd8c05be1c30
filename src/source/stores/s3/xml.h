/* The flat XML of AWS's answers, read with expat. */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* Called at each element's end, with its parent's name ("" for the root) and the text since the
 * last tag, which it may change. */
typedef int (*wfs_xml_visitor)(void *context, const char *parent, const char *element, char *text,
                               wfs_error *error);

/* NAME is for messages. A document with a DOCTYPE, and so with entities, is refused. */
int wfs_xml_read(const wfs_text *document, const char *name, wfs_xml_visitor visit, void *context,
                 wfs_error *error);
/* Sets *TEXT, which the caller frees, to that of the first ELEMENT, if there is one. */
int wfs_xml_get(const wfs_text *document, const char *name, const char *element, char **text,
                wfs_error *error);
/* The same, but NULL on failure too. */
char *wfs_xml_find(const wfs_text *document, const char *element);
/* The same for an error's Code, or "" unless it is a plain word. The rest of an error's document
 * may quote the request's signature and token. */
typedef struct wfs_error_code {
    char text[48];
} wfs_error_code;
wfs_error_code wfs_xml_error_code(const wfs_text *document);

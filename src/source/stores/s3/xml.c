#include "source/stores/s3/xml.h"

#include <expat.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"

#define MAX_DEPTH 16

struct reader {
    XML_Parser parser;
    wfs_xml_visitor visit;
    void *context;
    wfs_error *error;
    int result; /* the visitor's */
    bool is_stopped;
    char open[MAX_DEPTH + 1][48]; /* the names of the elements, from index 1 */
    size_t depth;
    wfs_text text;
};

static void stop(struct reader *reader)
{
    reader->is_stopped = true;
    XML_StopParser(reader->parser, XML_FALSE);
}

static void on_start(void *context, const char *element, const char **attributes)
{
    struct reader *reader = context;
    wfs_text_reset(&reader->text);
    if (reader->depth == MAX_DEPTH)
        stop(reader);
    else
        snprintf(reader->open[++reader->depth], sizeof(reader->open[0]), "%s", element);
}

static void on_text(void *context, const char *text, int length)
{
    struct reader *reader = context;
    wfs_text_add(&reader->text, text, (size_t)length);
}

static void on_end(void *context, const char *element)
{
    struct reader *reader = context;
    if (reader->is_stopped)
        return;
    reader->depth--;
    if (!wfs_text_extend(&reader->text, 0))
        reader->result = wfs_fail_memory(reader->error);
    else
        reader->result = reader->visit(reader->context, reader->open[reader->depth], element,
                                       reader->text.data, reader->error);
    wfs_text_reset(&reader->text);
    if (reader->result < 0)
        stop(reader);
}

static void on_doctype(void *context, const char *name, const char *system, const char *public,
                       int has_subset)
{
    stop(context);
}

int wfs_xml_read(const wfs_text *document, const char *name, wfs_xml_visitor visit, void *context,
                 wfs_error *error)
{
    struct reader reader = {
        .parser = XML_ParserCreate(NULL), .visit = visit, .context = context, .error = error};
    if (!reader.parser)
        return wfs_fail_memory(error);
    XML_SetUserData(reader.parser, &reader);
    XML_SetElementHandler(reader.parser, on_start, on_end);
    XML_SetCharacterDataHandler(reader.parser, on_text);
    XML_SetStartDoctypeDeclHandler(reader.parser, on_doctype);
    enum XML_Status status = XML_Parse(reader.parser, document->data, (int)document->length, true);
    XML_ParserFree(reader.parser);
    wfs_text_clear(&reader.text);
    WFS_TRY(reader.result);
    if (status != XML_STATUS_OK)
        return wfs_fail(error, EPROTO, "%s: the answer is not S3's XML; check the endpoint", name);
    return 0;
}

struct search {
    const char *element;
    char *found;
};

static int keep_first(void *context, const char *parent, const char *element, char *text,
                      wfs_error *error)
{
    struct search *search = context;
    if (search->found || strcmp(element, search->element) != 0)
        return 0;
    search->found = strdup(text);
    return search->found ? 0 : wfs_fail_memory(error);
}

int wfs_xml_get(const wfs_text *document, const char *name, const char *element, char **text,
                wfs_error *error)
{
    struct search search = {.element = element};
    int result = wfs_xml_read(document, name, keep_first, &search, error);
    *text = search.found;
    return result;
}

char *wfs_xml_find(const wfs_text *document, const char *element)
{
    char *text;
    wfs_xml_get(document, "", element, &text, NULL);
    return text;
}

wfs_error_code wfs_xml_error_code(const wfs_text *document)
{
    wfs_error_code code = {0};
    WFS_AUTOFREE char *found = wfs_xml_find(document, "Code");
    if (found && !found[strspn(found, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz")])
        snprintf(code.text, sizeof(code.text), "%s", found);
    return code;
}

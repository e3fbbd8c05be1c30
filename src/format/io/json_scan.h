/* Walks JSON text in place, one member at a time.
 *
 * A jansson tree takes ten times the memory of its text and cannot hold NaN or integers past int64,
 * all of which real headers have. So this finds the structure, and hands jansson only the single
 * strings and values that need decoding. The scanner borrows the text.
 *
 * A function that fails returns false and sets `problem`; after that, every function fails. */
#pragma once

#include <jansson.h>

#include "base/cleanup.h"
#include "base/error.h"
#include "base/slice.h"
#include "base/text.h"

WFS_DEFINE_AUTOPTR(json_t, json_decref)

#define WFS_JSON_MAX_DEPTH 128

typedef struct wfs_scanner {
    const char *start;
    const char *at;
    const char *end;
    const char *problem;
    bool lacks_memory; /* that is the problem, and the text may be sound */
    bool opened;       /* just after a { or [, where no comma is due */
} wfs_scanner;

wfs_scanner wfs_scan(const char *text, size_t length);
/* The next character that is not white space, or 0 at the end. */
char wfs_scan_peek(wfs_scanner *scanner);
/* Enters an object or an array; BRACKET is '{' or '['. */
bool wfs_scan_open(wfs_scanner *scanner, char bracket);
/* Steps to the next member's value, or returns false with no problem after the last. */
bool wfs_scan_member(wfs_scanner *scanner, wfs_slice *key, wfs_text *scratch);
bool wfs_scan_element(wfs_scanner *scanner);
/* A string points into the text, or into SCRATCH if it had escapes. */
bool wfs_scan_string(wfs_scanner *scanner, wfs_slice *string, wfs_text *scratch);
bool wfs_scan_unsigned(wfs_scanner *scanner, uint64_t *number);
/* Passes over any value, and gives its text in RAW unless that is NULL. */
bool wfs_scan_skip(wfs_scanner *scanner, wfs_slice *raw);

/* Has jansson parse TEXT with its FLAGS. Fails only for lack of memory: if the text is not valid,
 * VALUE is NULL, and PROBLEM, unless that is NULL, says why. The caller releases VALUE. */
int wfs_json_load(wfs_slice text, size_t flags, json_t **value, json_error_t *problem,
                  wfs_error *error);
/* Appends what jansson DUMPED as ASCII, if anything, with no control character left in it. */
void wfs_json_add_dumped(wfs_text *out, const char *dumped);

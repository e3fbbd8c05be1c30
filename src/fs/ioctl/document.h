/* The documents that WFS_IOC_DESCRIBE serves in pages. Those of one manifest are shared, since each
 * of its clients asks for the same list of tensors, and keeps it for as long as it is open. */
#pragma once

#include "base/set.h"
#include "format/manifest.h"

typedef struct wfs_document {
    wfs_link link;
    wfs_set *set;
    const wfs_manifest *manifest; /* which each user keeps alive; NULL if it is not shared */
    uint32_t subject;
    pthread_mutex_t lock; /* held while writing; the text then stays */
    bool is_written;
    wfs_text text;
} wfs_document;

typedef int (*wfs_document_writer)(void *context, wfs_text *out, wfs_error *error);

/* A reference to the document on SUBJECT of MANIFEST, or with NULL to a new one. */
int wfs_document_get(wfs_set *set, const wfs_manifest *manifest, uint32_t subject,
                     wfs_document_writer write, void *context, wfs_document **document,
                     wfs_error *error);
void wfs_document_unref(wfs_document *document);

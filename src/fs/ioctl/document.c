#include "fs/ioctl/document.h"

WFS_DEFINE_AUTOPTR(wfs_document, wfs_document_unref)

static bool same_document(const void *member, void *fresh)
{
    const wfs_document *a = member;
    const wfs_document *b = fresh;
    return a->manifest && a->manifest == b->manifest && a->subject == b->subject;
}

static int write_once(wfs_document *document, wfs_document_writer write, void *context,
                      wfs_error *error)
{
    WFS_LOCK(&document->lock);
    if (document->is_written)
        return 0;
    wfs_text_clear(&document->text);
    WFS_TRY(write(context, &document->text, error));
    document->is_written = !document->text.failed;
    return document->is_written ? 0 : wfs_fail_memory(error);
}

int wfs_document_get(wfs_set *set, const wfs_manifest *manifest, uint32_t subject,
                     wfs_document_writer write, void *context, wfs_document **document,
                     wfs_error *error)
{
    wfs_document *fresh = malloc(sizeof(*fresh));
    if (!fresh)
        return wfs_fail_memory(error);
    *fresh = (wfs_document){
        .link.hash = wfs_hash_number(subject, manifest ? (uintptr_t)manifest : (uintptr_t)fresh),
        .set = set,
        .manifest = manifest,
        .subject = subject,
        .lock = PTHREAD_MUTEX_INITIALIZER};
    WFS_AUTOPTR(wfs_document) found = wfs_set_intern(set, &fresh->link, same_document);
    if (found != fresh)
        free(fresh);
    if (!found)
        return wfs_fail_memory(error);
    WFS_TRY(write_once(found, write, context, error));
    *document = WFS_STEAL(found);
    return 0;
}

void wfs_document_unref(wfs_document *document)
{
    if (!document || !wfs_set_unref(document->set, &document->link, 1))
        return;
    wfs_text_clear(&document->text);
    free(document);
}

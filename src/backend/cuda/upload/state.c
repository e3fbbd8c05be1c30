#include "backend/cuda/upload/state.h"

#include <assert.h>
#include <string.h>

void wfs_cursor_skip(wfs_cursor *cursor, wfs_span span)
{
    size_t count = cursor->skipped_count;
    size_t place = WFS_BISECT(i, count, cursor->skipped[i].start > span.start);
    wfs_span *next = &cursor->skipped[place];
    if (place && next[-1].end == span.start && next[-1].reason == span.reason) {
        next[-1].end = span.end;
        return;
    }
    assert(count < WFS_MAX_SKIPPED);
    memmove(next + 1, next, (count - place) * sizeof(span));
    *next = span;
    cursor->skipped_count++;
}

wfs_span wfs_cursor_cut(wfs_cursor *cursor, uint64_t size, wfs_reason reason)
{
    if (!cursor->skipped_count) {
        uint64_t start = cursor->at;
        cursor->at = wfs_min(start + size, wfs_min(cursor->end, cursor->limit));
        return (wfs_span){start, cursor->at, reason};
    }
    wfs_span *first = cursor->skipped;
    wfs_span cut = {first->start, wfs_min(first->start + size, first->end), first->reason};
    first->start = cut.end;
    if (first->start == first->end) {
        cursor->skipped_count--;
        memmove(first, first + 1, cursor->skipped_count * sizeof(*first));
    }
    return cut;
}

#include "base/set.h"

#include "base/cleanup.h"

/* The table's key is the hash of the first link that has it, and so points to that link. */
static wfs_link *link_of(const void *key)
{
    return (wfs_link *)key;
}

static wfs_link *first_with(const wfs_set *set, const uint64_t *hash)
{
    return link_of(wfs_table_key(&set->table, (const char *)hash, sizeof(*hash)));
}

static bool make_first(wfs_set *set, wfs_link *link)
{
    return wfs_table_set(&set->table, (const char *)&link->hash, sizeof(link->hash), 0);
}

void *wfs_set_intern(wfs_set *set, wfs_link *fresh, wfs_same same)
{
    WFS_LOCK(&set->lock);
    fresh->next = first_with(set, &fresh->hash);
    for (wfs_link *link = fresh->next; link && same; link = link->next) {
        if (same(link, fresh)) {
            link->refs++;
            return link;
        }
    }
    fresh->refs = 1;
    return make_first(set, fresh) ? fresh : NULL;
}

void wfs_set_ref(wfs_set *set, wfs_link *link)
{
    WFS_LOCK(&set->lock);
    link->refs++;
}

bool wfs_set_unref(wfs_set *set, wfs_link *link, uint64_t count)
{
    WFS_LOCK(&set->lock);
    link->refs -= count;
    if (link->refs)
        return false;
    wfs_link *before = first_with(set, &link->hash);
    if (before == link && link->next) {
        make_first(set, link->next);
    } else if (before == link) {
        wfs_table_remove(&set->table, (const char *)&link->hash, sizeof(link->hash));
    } else {
        while (before->next != link)
            before = before->next;
        before->next = link->next;
    }
    return true;
}

void wfs_set_each(wfs_set *set, void (*visit)(void *member, void *context), void *context)
{
    for (size_t i = 0; i < set->table.capacity; i++) {
        for (wfs_link *link = link_of(set->table.slots[i].key), *next; link; link = next) {
            next = link->next;
            visit(link, context);
        }
    }
}

#include "service/resident/labels.h"

#include <assert.h>
#include <string.h>

#include "base/path.h"
#include "base/size.h"

/* Jobs that each link a model into a directory of their own bring a new name each time. */
#define MAX_UNKEPT 64

void wfs_labels_clear(wfs_labels *labels)
{
    for (size_t i = 0; i < labels->count; i++)
        free(labels->items[i].name);
    free(labels->items);
}

static void remove_label(wfs_labels *labels, wfs_label *label)
{
    free(label->name);
    labels->count--;
    memmove(label, label + 1, (size_t)(labels->items + labels->count - label) * sizeof(*label));
}

static void forget_surplus(wfs_labels *labels)
{
    wfs_label *oldest = NULL;
    size_t unkept = 0;
    for (size_t i = labels->count; i-- > 1;) {
        unkept += !labels->items[i].kept;
        oldest = labels->items[i].kept ? oldest : &labels->items[i];
    }
    if (unkept >= MAX_UNKEPT)
        remove_label(labels, oldest);
}

bool wfs_labels_add(wfs_labels *labels, const char *name, uint64_t volume, uint64_t version)
{
    wfs_label *known = wfs_labels_find(labels, name, volume);
    if (known) {
        *known = (wfs_label){known->name, volume, version, known->kept};
        return true;
    }
    forget_surplus(labels);
    char *own = strdup(name);
    if (own && WFS_APPEND(labels->items, labels->count, (wfs_label){own, volume, version}))
        return true;
    free(own);
    return false;
}

void wfs_label_supersede(wfs_label *label)
{
    label->superseded = true;
    label->kept = false;
}

void wfs_labels_supersede_all(wfs_labels *labels)
{
    for (size_t i = 0; i < labels->count; i++)
        wfs_label_supersede(&labels->items[i]);
}

wfs_label *wfs_labels_find(const wfs_labels *labels, const char *name, uint64_t volume)
{
    for (size_t i = 0; i < labels->count; i++)
        if (labels->items[i].volume == volume && strcmp(labels->items[i].name, name) == 0)
            return &labels->items[i];
    return NULL;
}

bool wfs_labels_within(const wfs_labels *labels, const char *path, uint64_t volume)
{
    for (size_t i = 0; i < labels->count; i++) {
        const wfs_label *label = &labels->items[i];
        if (volume && label->volume != volume)
            continue;
        bool is_of_mount = label->name[0] != '/' && !strstr(label->name, "://");
        if (*path ? wfs_path_within(label->name, path) : is_of_mount)
            return true;
    }
    return false;
}

const wfs_label *wfs_labels_chief_in(const wfs_labels *labels, uint64_t volume)
{
    const wfs_label *first = NULL;
    for (size_t i = 0; i < labels->count; i++) {
        const wfs_label *label = &labels->items[i];
        if (volume && label->volume != volume)
            continue;
        if (!label->superseded)
            return label;
        if (!first)
            first = label;
    }
    return first;
}

const wfs_label *wfs_labels_chief(const wfs_labels *labels)
{
    const wfs_label *chief = wfs_labels_chief_in(labels, 0);
    assert(chief);
    return chief;
}

void wfs_labels_forget(wfs_labels *labels, uint64_t volume)
{
    for (size_t i = labels->count; i-- > 0;) {
        if (labels->items[i].volume != volume)
            continue;
        if (labels->count > 1)
            remove_label(labels, &labels->items[i]);
        else
            wfs_label_supersede(&labels->items[i]);
    }
}

bool wfs_labels_keep(const wfs_labels *labels)
{
    for (size_t i = 0; i < labels->count; i++)
        if (labels->items[i].kept)
            return true;
    return false;
}

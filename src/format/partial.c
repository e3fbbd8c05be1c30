#include "format/partial.h"

#include "format/files/index.h"
#include "format/reader.h"
#include "format/safetensors/based.h"

typedef struct search {
    wfs_index index;
    wfs_table wanted;    /* each name's number */
    const char **places; /* each one's shard, or NULL */
    wfs_table needed;    /* those shards */
} search;

static void search_clear(search *s)
{
    wfs_index_clear(&s->index);
    wfs_table_clear(&s->wanted);
    wfs_table_clear(&s->needed);
    free(s->places);
}

static int note_place(void *context, wfs_slice tensor, const char *shard, wfs_error *error)
{
    search *s = context;
    uint32_t number = wfs_table_get(&s->wanted, tensor.bytes, tensor.length);
    if (number == WFS_ABSENT)
        return 0;
    s->places[number] = shard;
    return wfs_table_set(&s->needed, shard, strlen(shard), 0) ? 0 : wfs_fail_memory(error);
}

static bool find_shards(search *s, const wfs_fileset *fileset, const wfs_slice *names, size_t count)
{
    wfs_error ignored;
    s->places = calloc(count, sizeof(*s->places));
    for (size_t i = 0; i < count; i++)
        if (!wfs_table_set(&s->wanted, names[i].bytes, names[i].length, (uint32_t)i))
            return false;
    WFS_AUTOPTR(wfs_source) index =
        wfs_dirent_source(fileset->directory, wfs_fileset_index(fileset), &ignored);
    return s->places && index && wfs_index_read(&s->index, index, note_place, s, &ignored) == 0;
}

/* NULL too if another shard is missing. */
static wfs_fileset *needed_shards(const search *s, const wfs_fileset *fileset)
{
    WFS_AUTOPTR(wfs_fileset) part = wfs_fileset_new(fileset->directory, fileset->name);
    for (size_t i = 0; part && i < fileset->shard_count; i++) {
        const wfs_dirent *file = &fileset->files[i];
        if (file->error || (wfs_table_key(&s->needed, file->name, strlen(file->name)) &&
                            !wfs_fileset_add_shard(part, file)))
            return NULL;
    }
    if (!part || !part->shard_count || part->shard_count == fileset->shard_count ||
        !wfs_fileset_share_base(part, fileset))
        return NULL;
    part->version = fileset->version;
    return WFS_STEAL(part);
}

wfs_manifest *wfs_fileset_parse_for(const wfs_fileset *fileset, const wfs_slice *names,
                                    size_t count)
{
    WFS_AUTO(search) s = {0};
    if (!count || fileset->problem || fileset->shard_count < 2 || !wfs_fileset_index(fileset) ||
        fileset->is_secondary || !find_shards(&s, fileset, names, count))
        return NULL;
    wfs_error ignored;
    WFS_AUTOPTR(wfs_fileset) part = needed_shards(&s, fileset);
    WFS_AUTOPTR(wfs_manifest) manifest = part ? wfs_fileset_parse(part, &ignored) : NULL;
    /* In the other formats, what one shard holds can depend on the rest. */
    if (!manifest || manifest->format != wfs_safetensors_reader.format)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        uint32_t found = wfs_table_get(&manifest->by_name, names[i].bytes, names[i].length);
        if (found == WFS_ABSENT || !s.places[i] ||
            strcmp(part->files[manifest->tensors[found].source].name, s.places[i]) != 0)
            return NULL;
    }
    return WFS_STEAL(manifest);
}

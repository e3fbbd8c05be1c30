/* What unpack --keep-going saves of a damaged file, and its account of the rest. */
#pragma once

#include "ctl/write/outputs.h"
#include "format/manifest.h"

/* Owns all that it points to, but for `output`. Zero is a file with nothing wrong. */
typedef struct wfs_damage {
    char *cause;        /* the first message, which names the file */
    const char *output; /* the path of what was saved, or NULL */
    bool is_uncertain;  /* other bytes than the lost ones may be wrong */
    struct wfs_lost {
        uint64_t start;
        uint64_t end;
    } * lost; /* in order; the output has zeros there */
    size_t lost_count;
    wfs_manifest *manifest; /* of the output, if some is lost and it has a safetensors header */
} wfs_damage;

void wfs_damage_clear(wfs_damage *damage);
/* Records the failure in ERROR, unless there is a cause already. Fails if that is a lack of memory.
 */
int wfs_damage_note(wfs_damage *damage, wfs_error *error);

/* Gives what SOURCE stands for, as far as that can be told. Fails if nothing can be saved. */
int wfs_recovery_open(wfs_source *source, bool is_packed, wfs_extent *content, wfs_damage *damage,
                      wfs_error *error);
/* Writes every block of LAYOUT that can be read. That is CONTENT of SOURCE, unless it is a
 * difference's. Fails only if it cannot write, or lacks memory. */
int wfs_recover(const wfs_layout *layout, wfs_source *source, const wfs_extent *content,
                const wfs_output *output, wfs_jobs *jobs, wfs_damage *damage, wfs_error *error);

/* Append some lines, or a JSON object. */
void wfs_damage_text(const wfs_damage *damage, wfs_text *out);
void wfs_damage_json(const wfs_damage *damage, wfs_json *json);

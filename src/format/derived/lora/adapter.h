/* The settings of a LoRA, from the adapter_config.json that peft writes beside its tensors. */
#pragma once

#include "format/derived/lora/regex.h"
#include "format/files/fileset.h"
#include "format/io/json_scan.h"

#define WFS_ADAPTER_CONFIG "adapter_config.json"

/* Set `visits`, to which the work of matching is added, and leave zero the rest, which it owns. */
typedef struct wfs_adapter {
    uint64_t *visits;
    json_t *settings;
    wfs_regexes regexes;
} wfs_adapter;

void wfs_adapter_clear(wfs_adapter *adapter);
/* Reads the file beside TENSORS, which must be among the files of EDIT. Fails with the name of a
 * setting that is not understood. */
int wfs_adapter_read(wfs_adapter *adapter, const wfs_fileset *tensors, const wfs_fileset *edit,
                     wfs_error *error);

/* Whether the setting KEY is there, and is not null, false or empty. */
bool wfs_adapter_has(const wfs_adapter *adapter, const char *key);
/* Sets SCALING to what the product of MODULE's factors is multiplied by. Fails unless the settings
 * give that module a LoRA of RANK. */
int wfs_adapter_scaling(wfs_adapter *adapter, wfs_slice module, uint64_t rank, double *scaling,
                        wfs_error *error);
/* Whether MODULE is, or lies in, one of the modules_to_save. */
bool wfs_adapter_saves(const wfs_adapter *adapter, wfs_slice module);
/* Whether the task's model may end in a head that shares the weights of the embedding. */
bool wfs_adapter_may_have_tied_head(const wfs_adapter *adapter);

/* Where huggingface_hub keeps its files, found as it finds them. They need not exist. The caller
 * frees each path, which is NULL when memory runs out. */
#pragma once

char *wfs_hub_cache_path(void);
char *wfs_hub_token_path(void);

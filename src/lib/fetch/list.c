#include <weightfs/fetch.h>

#include "lib/locate/location.h"
#include "lib/waiting.h"
#include "source/stores/remote_store.h"

static int list(const char *url, wfs_text *names, wfs_error *error)
{
    if (!wfs_is_url(url))
        return wfs_fail(error, EINVAL, "%s: wfs_list_url takes only a URL", url);
    WFS_WAITING(waiting, NULL);
    WFS_AUTOPTR(wfs_store) store = NULL;
    WFS_AUTOFREE char *path = NULL;
    WFS_TRY(wfs_location_store(url, &store, &path, error));
    return wfs_store_list(store, path, names, error);
}

char *wfs_list_url(const char *url, wfs_error *error)
{
    wfs_error unwanted;
    WFS_AUTO(wfs_text) names = {0};
    return list(url, &names, error ? error : &unwanted) < 0 ? NULL : wfs_text_take(&names);
}

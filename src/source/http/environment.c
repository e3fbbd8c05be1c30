#include "source/http/environment.h"

#include <ctype.h>
#include <string.h>

#include "base/size.h"

/* S3 gives a connection 50 to 90 MB/s, so these fill a link of 12 to 25 Gbit/s. */
#define DEFAULT_CONNECTIONS 32
#define MAX_CONNECTIONS 256
#define DEFAULT_TIMEOUT 120
#define MAX_TIMEOUT 86400

const char *wfs_getenv_first(const char *const *names)
{
    for (; *names; names++) {
        const char *value = getenv(*names);
        if (value && *value)
            return value;
    }
    return NULL;
}

bool wfs_getenv_flag(const char *name)
{
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = wfs_getenv(name);
    for (size_t i = 0; value && i < WFS_COUNT(words); i++)
        if (strcasecmp(value, words[i]) == 0)
            return true;
    return false;
}

static int read_number(const char *name, unsigned most, unsigned *number, wfs_error *error)
{
    const char *value = wfs_getenv(name);
    if (!value)
        return 0;
    char *end;
    unsigned long parsed = strtoul(value, &end, 10);
    if (*end || parsed < 1 || parsed > most)
        return wfs_fail(error, EINVAL, "%s=%s: expected a number from 1 to %u", name, value, most);
    *number = (unsigned)parsed;
    return 0;
}

static int read_cache_limit(uint64_t *limit, wfs_error *error)
{
    static const char units[] = "KMGT";
    const char *value = wfs_getenv("WEIGHTFS_CACHE_LIMIT");
    if (!value)
        return 0;
    char *end;
    uint64_t number = strtoull(value, &end, 10);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    unsigned shift = 0;
    if (unit) {
        shift = 10 * (unsigned)(unit - units + 1);
        end++;
    }
    if (!isdigit((unsigned char)*value) || *end || number > (uint64_t)INT64_MAX >> shift)
        return wfs_fail(error, EINVAL,
                        "WEIGHTFS_CACHE_LIMIT=%s: expected a size such as 200G, or 0 for no cache",
                        value);
    *limit = number << shift;
    return 0;
}

int wfs_remote_settings_read(wfs_remote_settings *settings, wfs_error *error)
{
    unsigned timeout = DEFAULT_TIMEOUT;
    settings->cache_limit = WFS_CACHE_LIMIT_AUTO;
    settings->connections = DEFAULT_CONNECTIONS;
    WFS_TRY(read_number("WEIGHTFS_CONNECTIONS", MAX_CONNECTIONS, &settings->connections, error));
    WFS_TRY(read_number("WEIGHTFS_NETWORK_TIMEOUT", MAX_TIMEOUT, &timeout, error));
    settings->timeout = timeout;
    return read_cache_limit(&settings->cache_limit, error);
}

/* A process that is nothing but a service. Each returns its exit status. */
#pragma once

#include "layout/settings.h"

/* Runs until it is signalled. SOCKET is as for wfs_service_address. */
int wfs_serve(const wfs_settings *settings, const char *socket);
/* What WFS_ON_DEMAND_ARGUMENT asks for. */
int wfs_serve_on_demand(const char *socket);

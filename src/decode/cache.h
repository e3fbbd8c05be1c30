#pragma once

#include "os/memory_cache.h"

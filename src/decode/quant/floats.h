/* What the conversions to float32 share with their callers. */
#pragma once

/* A read may start at any byte of the output, which puts the floats after it at any address. */
typedef float wfs_float __attribute__((aligned(1), may_alias));

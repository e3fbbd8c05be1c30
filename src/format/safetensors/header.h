/* The start of a safetensors file: a length, and a header of that much JSON. */
#pragma once

#define WFS_SAFETENSORS_LENGTH_FIELD 8
/* The reference reader's. */
#define WFS_SAFETENSORS_MAX_HEADER 100000000

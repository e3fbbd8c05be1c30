/* What the libFuzzer targets share: a scratch directory, and the promises that they all check. */
#pragma once

#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Aborts with WHAT, which libFuzzer reports as a finding. */
void require(int condition, const char *what);
/* A directory of this process's own, made on first use and removed at exit. */
const char *scratch_directory(void);
/* Writes NAME in that directory, and returns its path, which lasts until the next call. */
const char *scratch_write(const char *name, const void *data, size_t size);
/* A safetensors file with the tensors `a` and `b`, of 8 and 5,000 bytes. */
const char *scratch_write_model(const char *name);
/* One line of valid UTF-8, not empty, without a control character. */
void require_message(const char *message, size_t capacity);

/* Lists of words in one string, which keep the tables of schemes and settings short. */
#pragma once

#include "base/slice.h"

/* Whether TEXT is one of WORDS, in any letter case. They are separated by spaces, and a `*` at the
 * start or the end of one stands for anything. */
bool wfs_is_among(wfs_slice text, const char *words);

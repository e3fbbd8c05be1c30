/* Holds a section of settings to its method's table, and says what it claims. */
#pragma once

#include "format/derived/schemes/methods.h"

/* The method that SECTION names, or that its keys give away; or NULL. */
const char *wfs_section_method(const wfs_section *section);
/* Fails, naming it, unless METHOD and each setting are known. */
int wfs_section_understand(const wfs_section *section, const char *method, wfs_claims *claims,
                           wfs_error *error);

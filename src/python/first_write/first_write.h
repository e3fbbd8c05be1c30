/* Makes safe the step by which torch gives a storage that copies on write its own memory.
 *
 * This is a library of its own because torch's exceptions pass through it, which needs the
 * compiler's runtime. The Python package finds what it exports by name (_cow/first_write.py). */
#pragma once

#define WFS_EXPORTED __attribute__((visibility("default")))

/* Has the loaded libraries whose names end in LIBRARY call TO in place of the function NAME. Unless
 * REAL is NULL, that first gets what they were linked to. What cannot be changed is left as it is,
 * so the caller has to see that the calls come. */
void wfs_redirect(const char *library, const char *name, void *to, void **real);

/* Each is called once, when torch has been loaded. */
WFS_EXPORTED void wfs_install_turns(void);
WFS_EXPORTED void wfs_install_waits(void);

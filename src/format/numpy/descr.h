/* From NumPy's description of a dtype, such as "<f4", to ours. */
#pragma once

#include "format/builder.h"

/* Sets the dtype of SPEC, which may borrow DESCR, and makes a DECODER for it without an extent.
 * False if there is none for it, for which the reason follows. */
bool wfs_npy_choose_dtype(wfs_slice descr, wfs_tensor_spec *spec, wfs_decoder *decoder);
#define WFS_NPY_NO_SUCH_DTYPE "its elements are records, or of a type that has no fixed bytes"

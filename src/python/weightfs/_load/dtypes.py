"""The element types of checkpoints, as frameworks and DLPack name them."""

import math
from typing import NamedTuple


class Dtype(NamedTuple):
    name: str  # in torch, and in NumPy or ml_dtypes
    code: int  # DLPack's
    bits: int


_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL = 0, 1, 2, 4, 5, 6

DTYPES = {
    "BOOL": Dtype("bool", _BOOL, 8),
    **{f"I{bits}": Dtype(f"int{bits}", _INT, bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": Dtype(f"uint{bits}", _UINT, bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": Dtype(f"float{bits}", _FLOAT, bits) for bits in (16, 32, 64)},
    **{f"C{bits}": Dtype(f"complex{bits}", _COMPLEX, bits) for bits in (64, 128)},
    "BF16": Dtype("bfloat16", _BFLOAT, 16),
    "F8_E4M3": Dtype("float8_e4m3fn", 10, 8),
    "F8_E4M3FNUZ": Dtype("float8_e4m3fnuz", 11, 8),
    "F8_E5M2": Dtype("float8_e5m2", 12, 8),
    "F8_E5M2FNUZ": Dtype("float8_e5m2fnuz", 13, 8),
    "F8_E8M0": Dtype("float8_e8m0fnu", 14, 8),
}
BYTE = DTYPES["U8"]

# What dtype= casts. Narrower floats are quantised, and mean nothing without their scales.
CASTABLE = frozenset({"F16", "BF16", "F32", "F64"})


def byte_shape(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The shape of a packed tensor as bytes: row by row if each row is whole bytes, else flat."""
    rows = math.prod(shape[:-1])
    if not shape or (size % rows if rows else size):
        return (size,)
    return (*shape[:-1], size // rows if rows else 0)

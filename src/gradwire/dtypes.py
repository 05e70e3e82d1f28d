"""The dtypes of the format, and exact conversion between the floats and their working types."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ._kernels import native

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# Python 3.11 has no type for "anything with the buffer protocol".
Buffer: TypeAlias = Any

U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
F32, F64, I64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
UNSIGNED: dict[int, np.dtype[Any]] = {1: U8, 2: U16, 4: U32, 8: U64}


class DType:
    __slots__ = ("id", "is_float", "is_narrow", "name", "numpy", "size", "working")

    def __init__(self, id: int, scalar: Any) -> None:
        self.id = id
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        self.name = self.numpy.name
        self.size = self.numpy.itemsize
        self.is_float = id <= 5
        self.is_narrow = 2 <= id <= 5
        self.working: np.dtype[Any] = F64 if id == 0 else F32

    def __repr__(self) -> str:
        return self.name


_SCALARS = (
    *(np.float64, np.float32, np.float16),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    *(np.complex64, np.complex128),
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    np.bool_,
)
DTYPES = tuple(DType(id, scalar) for id, scalar in enumerate(_SCALARS))
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BOOL = BY_NAME["bool"]


def widen(values: Array) -> Array:
    """Flat float values in their working type. They are not copied if they are in it already."""
    dtype = BY_NUMPY[values.dtype]
    if not dtype.is_narrow:
        return values
    wide = np.empty(values.size, F32)
    native.widen(values, dtype.id, wide)
    return wide


def narrow(values: Array, dtype: DType) -> Array:
    """Finite working values as `dtype`: to nearest even, and saturating."""
    if not dtype.is_narrow:
        return values
    out = np.empty(values.size, dtype.numpy)
    native.narrow(values, dtype.id, out)
    return out


def nonzero_bits(values: Array) -> Array:
    """Which flat elements have any bit set. Unlike `values != 0`, this counts -0.0."""
    if values.itemsize == 16:
        halves = values.view(U64)
        return np.asarray((halves[::2] | halves[1::2]) != 0)
    return np.asarray(values.view(UNSIGNED[values.itemsize]) != 0)

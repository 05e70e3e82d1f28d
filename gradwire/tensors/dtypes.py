"""The dtypes of the format, and exact conversion between the floats and their working types."""

from typing import Any, TypeAlias

import numpy as np

from .._kernels import native
from ..errors import InputError, quoted

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# Python 3.11 has no type for "anything with the buffer protocol".
Buffer: TypeAlias = Any

U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
F32, F64, I64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
UNSIGNED: dict[int, np.dtype[Any]] = {1: U8, 2: U16, 4: U32, 8: U64}
# In bytes. A smaller array is not worth a call to the system, and NumPy gives a larger huge pages.
_POPULATED = range(1 << 17, 1 << 22)


class DType:
    """A dtype of the format, from its `version` on. Arithmetic is in `working`; a narrow float is
    smaller than that. Those of version 2 are only carried."""

    __slots__ = ("id", "is_float", "is_narrow", "name", "numpy", "size", "version", "working")
    numpy: np.dtype[Any]

    def __init__(self, id: int, name: str) -> None:
        self.id, self.name = id, name
        self.version = 1 if id < len(_NAMES) else 2
        if name in _ONE_FIELD:
            self.numpy = np.dtype([(name, _ONE_FIELD[name])])
        elif name not in _FROM_ML_DTYPES:
            self.numpy = np.dtype(name)
        self.size = _FROM_ML_DTYPES.get(name) or self.numpy.itemsize
        self.is_float = id <= 5
        self.is_narrow = 2 <= id <= 5
        self.working: np.dtype[Any] = F64 if id == 0 else F32

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        # Dtypes are compared by identity, so a copy must be the same object.
        return _named, (self.name,)


def _named(name: str) -> DType:
    return BY_NAME[name]


class _LateDType(DType):
    """ml_dtypes can take a second to import, so its dtypes get `numpy` only on first use."""

    __slots__ = ()

    def __getattr__(self, attribute: str) -> np.dtype[Any]:
        if attribute != "numpy":
            raise AttributeError(attribute)
        import ml_dtypes

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        self.numpy = found
        return found


class _ByNumpy(dict[np.dtype[Any], DType]):
    def __missing__(self, kind: np.dtype[Any]) -> DType:
        found = BY_NAME.get(kind.names[0] if kind.names else kind.name)
        if not found or found.numpy != kind:
            raise KeyError(kind)
        return self.setdefault(kind, found)


# By id: those of version 1, and then those of version 2.
_NAMES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("complex64", "complex128", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "bool"),
)
_LATER_NAMES = (
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2", "float4_e2m1fn"),
    *("float6_e2m3fn", "float6_e3m2fn", "int4", "uint4", "complex32"),
    *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
)
# No library gives NumPy these, so each is a record with one field, of its own name.
_ONE_FIELD = dict.fromkeys(("float4_e2m1fn_x2", *_LATER_NAMES[-5:]), U8) | {"bits16": U16}
# With their sizes.
_FROM_ML_DTYPES = {
    name: {"bfloat16": 2, "complex32": 4}.get(name, 1)
    for name in (*_NAMES[3:6], *_LATER_NAMES)
    if name not in _ONE_FIELD
}
DTYPES = tuple(
    (_LateDType if name in _FROM_ML_DTYPES else DType)(id, name)
    for id, name in enumerate(_NAMES + _LATER_NAMES)
)
DTYPES_OF_VERSION = {1: DTYPES[: len(_NAMES)], 2: DTYPES}
# The names of those that NumPy itself lacks.
NOT_IN_NUMPY = {*_ONE_FIELD, *_FROM_ML_DTYPES}
BY_NUMPY = _ByNumpy()
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BOOL = BY_NAME["bool"]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype in which gradwire takes and gives the format's dtype of this name."""
    if not isinstance(name, str) or name not in BY_NAME:
        raise InputError(f"the dtype {quoted(name)} is not one of {', '.join(BY_NAME)}")
    return BY_NAME[name].numpy


def to_fill(size: int, dtype: np.dtype[Any]) -> Array:
    """`np.empty`, for an array that will be written whole."""
    array = np.empty(size, dtype)
    if array.nbytes in _POPULATED:
        native.populate(array)
    return array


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

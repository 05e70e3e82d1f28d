"""The caller's tensors as flat, contiguous, little-endian arrays. Inputs are never changed."""

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from .dtypes import BOOL, I64, U8, Array, DType
from .errors import InputError, quoted
from .frameworks import dtype_of, from_torch, is_torch
from .layers.header import Key
from .sparse import Sparse
from .wire.records import LIST, MAPPING, SINGLE

# Far beyond any real name, and small enough that a header always fits its record.
_MAX_NAME_BYTES = 1 << 16


class Source:
    """`values` are all the elements, or those at ascending `positions`."""

    __slots__ = ("dtype", "positions", "shape", "size", "values")

    def __init__(
        self, dtype: DType, shape: tuple[int, ...], values: Array, positions: Array | None = None
    ) -> None:
        self.dtype, self.shape, self.values, self.positions = dtype, shape, values, positions
        self.size = values.size if positions is None else math.prod(shape)

    def dense(self) -> Array:
        if self.positions is None:
            return self.values
        out = np.zeros(self.size, self.values.dtype)
        out[self.positions] = self.values
        return out


def unpack(tensors: Any) -> tuple[int, Iterable[tuple[Key, Any]]]:
    """The structure, and each tensor with its key."""
    if isinstance(tensors, Mapping):
        return MAPPING, tensors.items()
    if isinstance(tensors, list | tuple):
        return LIST, enumerate(tensors)
    return SINGLE, [(0, tensors)]


def pack(structure: int, tensors: dict[Key, Any]) -> Any:
    if structure == MAPPING:
        return tensors
    return list(tensors.values()) if structure == LIST else tensors[0]


def name_bytes(name: object) -> bytes:
    if not isinstance(name, str):
        raise InputError(f"a tensor's name must be text, not {quoted(name)}")
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        raise InputError(f"the name {quoted(name)} is not valid Unicode") from None
    if len(encoded) > _MAX_NAME_BYTES:
        raise InputError(f"the name {quoted(name)} is longer than {_MAX_NAME_BYTES} bytes")
    return encoded


def read_tensor(key: Key | None, tensor: Any) -> Source:
    try:
        if type(tensor) is not np.ndarray:
            if isinstance(tensor, Sparse):
                return _read_sparse(tensor.indices, tensor.values, tensor.shape)
            if is_torch(tensor) and str(tensor.layout) != "torch.strided":
                return _read_torch_sparse(tensor)
            tensor = as_array(tensor)
        dtype = dtype_of(tensor)
        return Source(dtype, tensor.shape, _flat(tensor, dtype))
    except InputError as error:
        raise error.at(key) from None


def as_array(value: Any) -> Array:
    if is_torch(value):
        return from_torch(value)
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask"):
            raise InputError("a masked array would lose its mask: pass array.filled(...)")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"expected an array or a tensor, not {type(value).__name__}")
    try:
        return np.from_dlpack(value)
    except Exception as error:
        # NumPy takes neither bfloat16 nor other devices' memory this way, and JAX exports no array
        # that lies on several devices.
        if hasattr(value, "__array__"):
            with suppress(Exception):
                return np.asarray(value)
        with suppress(Exception):
            return from_torch(sys.modules["torch"].from_dlpack(value))
        raise InputError(f"the array cannot be read through DLPack: {error}") from None


def _flat(array: Array, dtype: DType) -> Array:
    flat = array.ravel()
    if flat.dtype != dtype.numpy or not flat.flags.aligned:
        flat = flat.astype(dtype.numpy)
    if dtype is BOOL and flat.size and flat.view(U8).max() > 1:
        flat = flat.view(U8) != 0
    return flat


def _read_sparse(indices: Any, values: Any, shape: tuple[int, ...]) -> Source:
    indices, values = as_array(indices), as_array(values)
    if indices.ndim != 1 or values.shape != indices.shape:
        found = f"indices of shape {indices.shape} and values of shape {values.shape}"
        raise InputError(f"a Sparse needs one value for each flat index, but has {found}")
    if indices.size and indices.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {indices.dtype}")
    dtype, size = dtype_of(values), math.prod(shape)
    if (math.prod(filter(None, shape)) * dtype.size) >> 63:
        raise InputError(f"a {dtype.name} tensor of shape {shape} is too large for the format")
    for extreme in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= extreme < size:
            raise InputError(f"the index {extreme} is outside a tensor of {size} values")
    positions, values = np.require(indices, I64, ["C", "A"]), _flat(values, dtype)
    if (positions[1:] <= positions[:-1]).any():
        order = np.argsort(positions)
        positions, values = positions[order], values[order]
        repeated = positions[1:][positions[1:] == positions[:-1]]
        if repeated.size:
            raise InputError(f"the index {repeated[0]} is repeated")
    return Source(dtype, shape, values, positions)


def _read_torch_sparse(tensor: Any) -> Source:
    shape = tuple(tensor.shape)
    try:
        tensor = tensor.detach().to_sparse_coo()
    except (RuntimeError, NotImplementedError) as error:
        raise InputError(f"a tensor of layout {tensor.layout} cannot be read: {error}") from None
    # torch does not check indices, and merging repeats of a bad one would hide it.
    for axis, along in enumerate(from_torch(tensor._indices())):
        if along.size and not 0 <= along.min() <= along.max() < shape[axis]:
            raise InputError(f"a sparse tensor of shape {shape} has an index outside axis {axis}")
    starts = _flat_starts(tensor)
    if not tensor.is_coalesced() and np.unique(starts).size < starts.size:
        try:
            tensor = tensor.coalesce()
        except RuntimeError as error:
            raise InputError(f"the sparse tensor's repeats cannot be summed: {error}") from None
        starts = _flat_starts(tensor)
    run = math.prod(shape[tensor.sparse_dim() :])
    indices = (starts[:, None] + np.arange(run)).ravel()
    return _read_sparse(indices, from_torch(tensor._values()).ravel(), shape)


def _flat_starts(tensor: Any) -> Array:
    starts = np.zeros(tensor._nnz(), I64)
    for axis, along in enumerate(from_torch(tensor._indices())):
        starts += along * math.prod(tensor.shape[axis + 1 :])
    return starts

"""Floats of 4 and 6 bits: one to a byte in an array, and end to end in a file, low bits first."""

import numpy as np

from ..errors import Failure
from .checkpoint import Array, TensorSpec

BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}
# A whole number of bytes for either width, and little memory at a byte a bit.
_VALUES_AT_ONCE = 1 << 20


def stored_bits(spec: TensorSpec) -> int:
    return spec.size * BITS.get(spec.dtype_name, 8 * spec.dtype.itemsize)


def stored_size(spec: TensorSpec) -> int:
    return stored_bits(spec) // 8


def unpack(data: Array, spec: TensorSpec) -> Array:
    """The bytes of an array, from those of a file. For most dtypes they are the same."""
    if not (bits := BITS.get(spec.dtype_name)):
        return data
    values = np.empty(spec.size, np.uint8)
    for at in range(0, spec.size, _VALUES_AT_ONCE):
        piece = data[at * bits // 8 :][: _VALUES_AT_ONCE * bits // 8]
        rows = np.unpackbits(piece, bitorder="little").reshape(-1, bits)
        values[at : at + len(rows)] = np.packbits(rows, axis=1, bitorder="little")[:, 0]
    return values


def pack(name: str, tensor: Array, spec: TensorSpec) -> Array:
    values = tensor.ravel().view(np.uint8)
    if not (bits := BITS.get(spec.dtype_name)):
        return values
    if values.max(initial=0) >> bits:
        raise Failure(f"{name!r} has bits set that a {spec.dtype_name} does not have")
    data = np.empty(stored_size(spec), np.uint8)
    for at in range(0, spec.size, _VALUES_AT_ONCE):
        column = values[at : at + _VALUES_AT_ONCE, None]
        piece = np.packbits(np.unpackbits(column, 1, bits, "little"), bitorder="little")
        data[at * bits // 8 :][: piece.size] = piece
    return data

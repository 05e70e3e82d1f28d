"""The `none` coder: symbols packed at a fixed width."""

from collections.abc import Iterator

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import U8, Array, Buffer
from ..wire.fields import load_bytes
from ..wire.refusals import checked
from .stored import SPARE, SYMBOL_TYPES, Stored

NONE = 0


def packed_size(count: int, width: int) -> int:
    return (count * width + 7) >> 3


def pack(symbols: Array, width: int) -> Buffer:
    if width == 8 * symbols.itemsize:
        return symbols.view(U8)
    if width == 0:
        return b""
    if width > 8 * symbols.itemsize:
        symbols = symbols.astype(SYMBOL_TYPES[width])
    out = np.empty(packed_size(symbols.size, width) + SPARE, U8)
    return out[: native.pack(symbols, width, out)]


def unpack(data: Buffer, count: int, width: int) -> Array:
    kind = SYMBOL_TYPES[width]
    if width == 8 * kind.itemsize:
        return np.frombuffer(data, kind)
    if width == 0:
        return np.zeros(count, kind)
    symbols = np.empty(count, kind)
    checked(native.unpack(data, width, symbols))
    return symbols


class Packed(Stored):
    __slots__ = ()
    coder = "none"

    def __init__(self, fields: Iterator[int], body: memoryview, count: int, width: int) -> None:
        self.count, self.width, self.payload = count, width, load_bytes(fields, body)

    def symbols(self) -> Array:
        return unpack(self.payload, self.count, self.width)

"""The `rice` coder. It has no table and no state, so it wins on short streams of small numbers."""

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import U8, Array, Buffer
from ..wire.fields import Cursor, varint
from ..wire.refusals import checked, refuse
from .stored import SPARE, SYMBOL_TYPES, Stored

RICE = 1


def read_shift(cursor: Cursor, width: int) -> int:
    shift = cursor.u8("shift")
    if shift > width:
        raise refuse("shift", f"a shift of {shift} exceeds the stream's width of {width}")
    return shift


class RicePlan:
    """The best Rice code for some symbols. `size` is what it takes after the coder and width."""

    __slots__ = ("_length", "_shift", "_symbols", "_width", "size")

    def __init__(self, symbols: Array, width: int) -> None:
        bits, self._shift = native.rice_plan(symbols, width)
        self._symbols, self._width = symbols, width
        self._length = (bits + 7) >> 3
        self.size = 1 + len(varint(self._length)) + self._length

    def write(self) -> list[Buffer]:
        out = np.empty(self._length + SPARE, U8)
        length = native.rice_encode(self._symbols, self._width, self._shift, out)
        return [bytes((RICE, self._width, self._shift)) + varint(length), out[:length]]


class Rice(Stored):
    __slots__ = ("_shift",)
    coder = "rice"

    def __init__(self, cursor: Cursor, count: int, width: int) -> None:
        self.count, self.width = count, width
        self._shift = read_shift(cursor, width)
        self.payload = cursor.take(cursor.varint("length"), "Rice codes")

    def symbols(self) -> Array:
        symbols = np.empty(self.count, SYMBOL_TYPES[self.width])
        checked(native.rice_decode(self.payload, self.width, self._shift, symbols))
        return symbols

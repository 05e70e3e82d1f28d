"""The `rice` coder. It has no table and no state, so it wins on short streams of small numbers."""

from collections.abc import Iterator

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import Array
from ..wire.fields import Cursor, Fields, load_bytes
from ..wire.refusals import checked, refuse
from .stored import SYMBOL_TYPES, Stored

RICE = 1


def read_shift(cursor: Cursor, width: int) -> int:
    shift = cursor.u8("shift")
    if shift > width:
        raise refuse("shift", f"a shift of {shift} exceeds the stream's width of {width}")
    return shift


def parse_rice(cursor: Cursor, width: int) -> Fields:
    shift = read_shift(cursor, width)
    return RICE, width, shift, cursor.skip(cursor.varint("length"), "Rice codes"), cursor.at


class Rice(Stored):
    __slots__ = ("_shift",)
    coder = "rice"

    def __init__(self, fields: Iterator[int], body: memoryview, count: int, width: int) -> None:
        self.count, self.width = count, width
        self._shift, self.payload = next(fields), load_bytes(fields, body)

    def symbols(self) -> Array:
        symbols = np.empty(self.count, SYMBOL_TYPES[self.width])
        checked(native.rice_decode(self.payload, self.width, self._shift, symbols))
        return symbols

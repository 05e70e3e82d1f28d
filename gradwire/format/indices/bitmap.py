"""The `bitmap` encoding: a bit for each position of the range."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import I64, U8, Array, Buffer
from ..coders.streams import load_stream, parse_stream, write_stream
from ..wire.fields import Cursor, Fields
from ..wire.limits import MAX_SPAN
from ..wire.refusals import checked, refuse
from .positions import Positions


def check_span(span: int) -> None:
    if span > MAX_SPAN:
        raise refuse("segment-span", f"a span of {span} is beyond this encoding's {MAX_SPAN}")


def empty_bitmap(span: int) -> Array:
    return np.zeros((span + 7) >> 3, U8)


def set_bits(bitmap: Array, start: int, span: int, most: int) -> Array:
    positions = np.empty(most, I64)
    return positions[: checked(native.bitmap_decode(bitmap, start, span, positions))]


class Bitmap(Positions):
    __slots__ = ()
    id, name, max_span = 4, "bitmap", MAX_SPAN

    @classmethod
    def parse(cls, cursor: Cursor, span: int, count: int) -> Fields:
        check_span(span)
        return parse_stream(cursor, (span + 7) >> 3, 8)

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, start: int, span: int, count: int
    ) -> Self:
        return cls(start, span, count, None, load_stream(fields, body, (span + 7) >> 3))

    def _decode(self) -> Array:
        assert self.stream
        positions = set_bits(self.stream.symbols(), self.start, self.span, self.count)
        if positions.size != self.count:
            raise refuse("positions", f"a bitmap has {positions.size} bits set, not {self.count}")
        return positions

    def write(self, coder: str) -> list[Buffer]:
        bitmap = empty_bitmap(self.span)
        native.bitmap_encode(self.array(), self.start, bitmap)
        return write_stream(bitmap, 8, coder, width=8)

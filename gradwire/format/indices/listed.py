"""Encodings with one symbol for each position: `int32`, `int64` and `delta`."""

from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import I64, U32, U64, UNSIGNED, Array, Buffer
from ..coders.streams import AUTO, load_stream, parse_stream, write_stream, write_streams
from ..wire.fields import Cursor, Fields
from ..wire.refusals import checked
from .positions import Positions


class Listed(Positions):
    __slots__ = ()
    width: ClassVar[int] = 64
    gaps: ClassVar[bool] = False

    @classmethod
    def parse(cls, cursor: Cursor, span: int, count: int) -> Fields:
        return parse_stream(cursor, count, cls.width)

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, start: int, span: int, count: int
    ) -> Self:
        return cls(start, span, count, None, load_stream(fields, body, count))

    def _decode(self) -> Array:
        assert self.stream
        positions = np.empty(self.count, I64)
        symbols = self.stream.symbols()
        checked(native.positions_decode(symbols, self.gaps, self.start, self.span, positions))
        return positions

    def write(self, coder: str) -> list[Buffer]:
        # Whoever asks for these wants plain integers, unless they name a coder too.
        offsets = (self.array() - self.start).astype(UNSIGNED[self.width // 8])
        return write_stream(
            offsets, self.width, "none" if coder == AUTO else coder, width=self.width
        )


class Int32(Listed):
    __slots__ = ()
    id, name, width, max_span = 1, "int32", 32, 1 << 31


class Int64(Listed):
    __slots__ = ()
    id, name = 2, "int64"


class Delta(Listed):
    __slots__ = ()
    id, name, gaps = 3, "delta", True

    def write(self, coder: str) -> list[Buffer]:
        gaps = np.empty(self.count, U64 if self.span >> 32 else U32)
        native.gaps_encode(self.array(), self.start, gaps)
        return write_stream(gaps, self.width, coder, decaying=True)


def write_deltas(positions: Array, ends: Array) -> list[bytes]:
    """What `Delta` writes for each part of `positions`, none empty, from 0 and below 2^32."""
    gaps = np.empty(positions.size, U32)
    native.gaps_of_each(positions, ends, gaps)
    return write_streams(gaps, ends, Delta.width, decaying=True)

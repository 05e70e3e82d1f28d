"""The `grid` block: signed multiples of one step, with centroids and an optional trellis."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import U8, Array, Buffer
from ..coders.rans import Contexts
from ..coders.stored import Symbols, symbols_of
from ..coders.streams import BatchContexts, load_stream, parse_stream, write_stream, write_streams
from ..wire.fields import Cursor, Fields, load_bytes
from ..wire.refusals import checked
from .block import Block

CODE_BITS = 30
_TRELLIS = 4


class GridBlock(Block):
    __slots__ = ("codes", "contexts", "magnitudes", "trellis")
    id, name = 3, "grid"

    def __init__(
        self,
        count: int,
        magnitudes: Array,
        trellis: bool,
        codes: Symbols,
        contexts: Contexts | None = None,
    ) -> None:
        """`magnitudes` is the step, then up to three centroids."""
        self.count, self.magnitudes, self.trellis = count, magnitudes, trellis
        self.codes, self.contexts = codes, contexts

    @classmethod
    def parse(cls, cursor: Cursor, count: int, real_size: int) -> Fields:
        form = cursor.u8("grid form")
        if form >> 3:
            raise cursor.unassigned("grid-form", "grid form", form)
        magnitudes = cursor.skip((1 + (form & 3)) * real_size, "step and centroids")
        return (form & _TRELLIS, magnitudes, cursor.at) + parse_stream(cursor, count, CODE_BITS)

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, count: int, working: np.dtype[Any]
    ) -> Self:
        trellis, magnitudes = bool(next(fields)), np.frombuffer(load_bytes(fields, body), working)
        return cls(count, magnitudes, trellis, load_stream(fields, body, count))

    def write(self, coder: str) -> list[Buffer]:
        form = self.magnitudes.size - 1 | _TRELLIS * self.trellis
        codes = symbols_of(self.codes)
        stream = write_stream(
            codes, CODE_BITS, coder, decaying=True, contexts=self.contexts, prefer_speed=True
        )
        return [bytes((form,)), self.magnitudes.view(U8), *stream]

    def streams(self) -> Iterable[Symbols]:
        return (self.codes,)

    def expand(self, sum: Array, add: bool) -> None:
        checked(native.grid_expand(symbols_of(self.codes), self.trellis, self.magnitudes, sum, add))

    def negated(self) -> "GridBlock":
        return GridBlock(self.count, -self.magnitudes, self.trellis, self.codes)


def write_grid_blocks(
    codes: Array,
    ends: Array,
    contexts: BatchContexts | None,
    magnitudes: Array,
    used: list[int],
    trellises: list[int],
    coder: str,
) -> list[bytes]:
    """What `GridBlock` writes for each part of `codes`, and no bytes for an empty one. Each has a
    row of `magnitudes`, and uses its first few."""
    streams = write_streams(
        codes, ends, CODE_BITS, coder, decaying=True, contexts=contexts, prefer_speed=True
    )
    data, size = magnitudes.tobytes(), magnitudes.itemsize
    starts = range(0, len(data), magnitudes.strides[0])
    return [
        stream and bytes((count - 1 | _TRELLIS * trellis,)) + data[at : at + count * size] + stream
        for stream, at, count, trellis in zip(streams, starts, used, trellises, strict=True)
    ]

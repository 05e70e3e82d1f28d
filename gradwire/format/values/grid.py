"""The `grid` block: signed multiples of one step, with centroids and an optional trellis."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import U8, Array, Buffer
from ..coders.rans import Contexts
from ..coders.stored import Symbols, symbols_of
from ..coders.streams import read_stream, write_stream
from ..wire.fields import Cursor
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
    def read(cls, cursor: Cursor, count: int, working: np.dtype[Any]) -> Self:
        form = cursor.u8("grid form")
        if form >> 3:
            raise cursor.unassigned("grid-form", "grid form", form)
        magnitudes = cursor.take((1 + (form & 3)) * working.itemsize, "step and centroids")
        codes = read_stream(cursor, count, CODE_BITS)
        return cls(count, np.frombuffer(magnitudes, working), bool(form & _TRELLIS), codes)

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

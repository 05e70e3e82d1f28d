"""The `lowrank` block: a product of integer factors, so every decoder sums to the same bits."""

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from .._kernels import NOTHING, native
from ..coders.rans import Contexts
from ..coders.stored import Symbols, symbols_of
from ..coders.streams import read_stream, write_stream
from ..dtypes import U8, U16, U32, Array, Buffer
from ..wire.fields import Cursor, varint
from ..wire.limits import MAX_ENTRIES
from ..wire.refusals import refuse
from .block import Block

WEIGHT_BITS, FACTOR_BITS = 15, 16


class LowRankBlock(Block):
    __slots__ = ("columns", "contexts", "left", "rank", "right", "scale", "weights")
    id, name = 4, "lowrank"

    def __init__(
        self,
        rows: int,
        columns: int,
        rank: int,
        scale: Array,
        factors: tuple[Symbols, Symbols, Symbols],
        contexts: tuple[Contexts | None, Contexts | None] = (None, None),
    ) -> None:
        """`scale` holds one real. `factors` are the weights, then the left and right codes."""
        self.count, self.columns, self.rank, self.scale = rows * columns, columns, rank, scale
        self.weights, self.left, self.right = factors
        self.contexts = contexts

    @classmethod
    def read(cls, cursor: Cursor, count: int, working: np.dtype[Any]) -> Self:
        columns = cursor.varint("columns")
        if not columns or count % columns:
            raise refuse("lowrank-shape", f"{count} values do not make rows of {columns}")
        rows, rank = count // columns, cursor.varint("factor rank")
        if rank > cursor.limits.max_factor_rank:
            raise cursor.limits.exceeded("max_factor_rank", rank)
        if not 1 <= rank <= min(rows, columns) or rank * max(rows, columns) > MAX_ENTRIES:
            raise refuse("lowrank-shape", f"{rows} by {columns} cannot have factors of rank {rank}")
        scale = np.frombuffer(cursor.take(working.itemsize, "scale"), working)
        weights = read_stream(cursor, rank, WEIGHT_BITS)
        left = read_stream(cursor, rank * rows, FACTOR_BITS)
        right = read_stream(cursor, rank * columns, FACTOR_BITS)
        return cls(rows, columns, rank, scale, (weights, left, right))

    def write(self, coder: str) -> list[Buffer]:
        parts = [varint(self.columns) + varint(self.rank), self.scale.view(U8)]
        parts += write_stream(symbols_of(self.weights), WEIGHT_BITS, coder)
        for factor, contexts in zip((self.left, self.right), self.contexts, strict=True):
            codes = symbols_of(factor)
            parts += write_stream(
                codes, FACTOR_BITS, coder, decaying=True, contexts=contexts, hasty=True
            )
        return parts

    def streams(self) -> Iterable[Symbols]:
        return self.weights, self.left, self.right

    def _factors(self) -> list[Array]:
        if not math.isfinite(self.scale[0]):
            raise refuse("not-finite", "the scale of a low-rank layer is not finite")
        return [symbols_of(stream).astype(U16, copy=False) for stream in self.streams()]

    def check(self, working: np.dtype[Any]) -> None:
        self._factors()

    def expand(self, sum: Array, add: bool) -> None:
        self._apply(self.scale, 0, sum if add else NOTHING, sum)

    def subtract_from(self, values: Array, first_row: int, out: Array) -> None:
        """What the block leaves of `values`, which are whole rows from `first_row` on."""
        self._apply(-self.scale, first_row, values, out)

    def _apply(self, scale: Array, first_row: int, onto: Array, out: Array) -> None:
        scratch = np.empty((self.rank + 1) // 2 * (self.columns + 70) + 16, U32)
        native.lowrank_expand(*self._factors(), scale, first_row, onto, out, scratch)

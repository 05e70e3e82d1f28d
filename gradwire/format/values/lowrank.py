"""The `lowrank` block: a product of integer factors, so every decoder sums to the same bits."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ..._kernels import NOTHING, native
from ...tensors.dtypes import U8, U16, U32, Array, Buffer
from ...threads import run_in_order
from ..coders.rans import Contexts
from ..coders.stored import Symbols, symbols_of
from ..coders.streams import BatchContexts, load_stream, parse_stream, write_stream, write_streams
from ..wire.fields import Cursor, Fields, load_bytes, varint
from ..wire.limits import MAX_ENTRIES
from ..wire.refusals import refuse
from .block import Block

WEIGHT_BITS, FACTOR_BITS = 15, 16
# A smaller product is done before another thread could start on it.
_THREAD_FROM = 1 << 20


class LowRankBlock(Block):
    __slots__ = ("columns", "contexts", "left", "rank", "right", "scale", "weights")
    id, name, is_factored = 4, "lowrank", True
    rank: int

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
    def parse(cls, cursor: Cursor, count: int, real_size: int) -> Fields:
        columns = cursor.varint("columns")
        if not columns or count % columns:
            raise refuse("lowrank-shape", f"{count} values do not make rows of {columns}")
        rows, rank = count // columns, cursor.varint("factor rank")
        if rank > cursor.limits.max_factor_rank:
            raise cursor.limits.exceeded("max_factor_rank", rank)
        if not 1 <= rank <= min(rows, columns) or rank * max(rows, columns) > MAX_ENTRIES:
            raise refuse("lowrank-shape", f"{rows} by {columns} cannot have factors of rank {rank}")
        return (
            (columns, rank, cursor.skip(real_size, "scale"), cursor.at)
            + parse_stream(cursor, rank, WEIGHT_BITS)
            + parse_stream(cursor, rank * rows, FACTOR_BITS)
            + parse_stream(cursor, rank * columns, FACTOR_BITS)
        )

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, count: int, working: np.dtype[Any]
    ) -> Self:
        columns, rank = next(fields), next(fields)
        rows, scale = count // columns, np.frombuffer(load_bytes(fields, body), working)
        weights, left = load_stream(fields, body, rank), load_stream(fields, body, rank * rows)
        right = load_stream(fields, body, rank * columns)
        return cls(rows, columns, rank, scale, (weights, left, right))

    def write(self, coder: str) -> list[Buffer]:
        parts = [varint(self.columns) + varint(self.rank), self.scale.view(U8)]
        parts += write_stream(symbols_of(self.weights), WEIGHT_BITS, coder)
        for factor, contexts in zip((self.left, self.right), self.contexts, strict=True):
            codes = symbols_of(factor)
            parts += write_stream(
                codes, FACTOR_BITS, coder, decaying=True, contexts=contexts, prefer_speed=True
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
        self.expand_in_threads(sum, add, 1)

    def negated(self) -> "LowRankBlock":
        rows, factors = self.count // self.columns, (self.weights, self.left, self.right)
        return LowRankBlock(rows, self.columns, self.rank, -self.scale, factors)

    def expand_in_threads(self, sum: Array, add: bool, threads: int) -> None:
        self._apply(self.scale, sum if add else NOTHING, sum, threads)

    def _apply(self, scale: Array, onto: Array, out: Array, threads: int) -> None:
        (weights, left, right), columns = self._factors(), self.columns

        def band(top: int, bottom: int) -> None:
            part = slice(top * columns, bottom * columns)
            scratch = np.empty(native.lowrank_expand_scratch(self.rank, columns), U32)
            native.lowrank_expand(weights, left, right, scale, top, onto[part], out[part], scratch)

        rows = self.count // columns
        if threads == 1 or self.count < _THREAD_FROM:
            return band(0, rows)
        edges = sorted({rows * n // threads for n in range(threads + 1)})
        list(run_in_order([partial(band, *ends) for ends in pairwise(edges)], threads))


def write_lowrank_blocks(
    columns: list[int],
    ranks: Array,
    scales: Array,
    weights: Array,
    codes: Array,
    ends: Array,
    contexts: BatchContexts | None,
    coder: str,
) -> list[bytes]:
    """What `LowRankBlock` writes for each rank, and no bytes for a rank of 0. The parts of `codes`
    are each block's left factor and then its right."""
    factors = write_streams(
        codes, ends, FACTOR_BITS, coder, decaying=True, contexts=contexts, prefer_speed=True
    )
    data, size = scales.tobytes(), scales.itemsize
    each = (
        *(columns, ranks.tolist(), range(0, len(data), size)),
        *(write_streams(weights, ranks.cumsum(), WEIGHT_BITS, coder), factors[::2], factors[1::2]),
    )
    return [
        b"".join((varint(width), varint(rank), data[at : at + size], *streams)) if rank else b""
        for width, rank, at, *streams in zip(*each, strict=True)
    ]

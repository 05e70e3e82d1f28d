"""`Factors`: the directions of a batch of matrices, rounded and written as `lowrank` segments."""

import numpy as np

from ..._kernels import native
from ...format.coders.rans import MAX_TABLES, Contexts
from ...format.indices import DENSE
from ...format.segment import segment_fields
from ...format.values import LowRankBlock
from ...format.values.lowrank import write_lowrank_blocks
from ...format.wire.limits import MAX_ENTRIES
from ...tensors.dtypes import F32, I64, U8, U16, U32, Array
from . import constants
from .matrices import Matrices, joined
from .stream_table import StreamTable
from .views import stored

# Above every class that the kernels give, so that a dead row's class of 0 has a table to itself.
_LIVE_CLASS = 64


class Factors:
    """`ranks` are those asked for, less any directions that round to nothing at these `steps`."""

    def __init__(self, matrices: Matrices, ranks: Array, steps: Array) -> None:
        self._views, self._shapes, self.ranks = matrices.views, matrices.shapes, ranks.copy()
        views, count, most = matrices.views, len(ranks), max(ranks.tolist())
        found = np.array([view.strengths.size for view in views], I64)
        directions = joined([view.directions for view in views])
        strengths = joined([view.strengths for view in views])
        self._scratch_size = native.lowrank_expand_scratch(most, matrices.longest)
        self._scales, self._weights = np.empty(count, F32), np.empty(most * count, U16)
        self._codes = np.empty(most * matrices.lines, U16)
        self._streams = StreamTable(2 * count, matrices.lines + 2 * most * count)
        given = self._shapes, found, directions, strengths, self.ranks, steps
        blocks = self._scales, self._weights, self._codes
        scratch = np.empty(native.round_factors_scratch(matrices.longest), F32)
        native.round_factors(
            *given, constants.for_kernels(), *blocks, *self._streams.arrays(), scratch
        )

    def add(self, sign: int, onto: Array, out: Array) -> None:
        factors = self.ranks, self._scales * F32.type(sign), self._weights, self._codes
        native.add_factors(self._shapes, *factors, onto, out, np.empty(self._scratch_size, U32))

    def segments(self) -> list[list[bytes]]:
        """For each view."""
        views, ends = self._views, self._streams.ends
        context, scales = views[0].part.prepared.context, stored(self._scales, views)
        ranks, columns = self.ranks.tolist(), [view.columns for view in views]
        factors = self._weights[: sum(ranks)], self._codes[: ends[-1]], ends
        blocks = write_lowrank_blocks(
            columns, self.ranks, scales, *factors, self._streams.contexts(), context.coder
        )
        segments: list[list[bytes]] = []
        for place, (view, rank, block) in enumerate(zip(views, ranks, blocks, strict=True)):
            part = view.part
            if not rank:
                segments.append([])
            elif view.live_rows is None and rank * view.rows <= MAX_ENTRIES:
                size = part.prepared.context.size
                fields = segment_fields(part.start, part.size, size, DENSE, LowRankBlock.id, 0)
                segments.append([fields + block])
            else:
                segments.append(self._by_rows(place, scales[place : place + 1]))
        return segments

    def _by_rows(self, place: int, scale: Array) -> list[bytes]:
        """For a left factor that has dead rows to be put back, or is too long for one segment."""
        view, rank = self._views[place], int(self.ranks[place])
        part, context, columns = view.part, view.part.prepared.context, view.columns
        first = int(self.ranks[:place].sum())
        middle, end = self._streams.ends[2 * place : 2 * place + 2].tolist()
        left = self._codes[middle - rank * view.rows : middle].reshape(rank, -1)
        weights, right = self._weights[first : first + rank], self._codes[middle:end]
        own, top = self._streams.contexts_of(2 * place), 0
        if view.live_rows is not None:
            top = int(view.live_rows[0])
            left, own = _with_dead_rows(left, own, view.live_rows - top)
        rows, segments = left.shape[1], []
        count = -(-rows * rank // (MAX_ENTRIES // 2))
        for n in range(count):
            some = slice(rows * n // count, rows * (n + 1) // count)
            factors = weights, left[:, some].ravel(), right
            classes = own and own._replace(column_classes=np.asarray(own.column_classes)[some])
            contexts = classes, self._streams.contexts_of(2 * place + 1)
            block = LowRankBlock(some.stop - some.start, columns, rank, scale, factors, contexts)
            start = part.start + (top + some.start) * columns
            fields = segment_fields(start, block.count, context.size, DENSE, block.id, 0)
            segments.append(b"".join((fields, *block.write(context.coder))))
        return segments


def _with_dead_rows(left: Array, own: Contexts | None, live: Array) -> tuple[Array, Contexts]:
    rank, rows = len(left), int(live[-1]) + 1
    whole, classes = np.zeros((rank, rows), U16), np.zeros(rows, U8)
    own = own or Contexts(np.zeros(rank, U8), np.zeros(1, U8), 1, 0)
    directions, lines, tables, floor = np.asarray(own[0]), np.asarray(own[1]), own.tables, own.floor
    whole[:, live], classes[live] = left, lines + _LIVE_CLASS
    # No live row may fall to the first table.
    more = min(tables + floor - int(np.min(directions) + np.min(lines)) + 1, MAX_TABLES)
    return whole, Contexts(directions, classes, more, _LIVE_CLASS + floor + tables - more)

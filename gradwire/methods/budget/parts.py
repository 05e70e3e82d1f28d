"""Cutting tensors into parts: ranges that are coded apart, each seen as one matrix."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np

from ...format.transforms import as_matrix
from ...format.wire.fields import varint
from ...format.wire.limits import MAX_ENTRIES
from ...format.wire.records import HEADER_BYTES
from ...tensors.dtypes import Array, DType
from ..prepared import Prepared
from ..segments import ENCODINGS
from .state import WarmStart

# The matrices of a stack are at least this wide and high. Convolutions' kernels are smaller.
_STACKED_FROM = 16
# A long vector is folded into rows of this length, so that its scale can vary along it. From the
# second length on, that is worth another segment for a ragged end.
_FOLD, _FOLD_FROM, _RAGGED_FROM = 64, 1 << 12, 1 << 14
# Copying a smaller matrix into a batch costs less than calling the kernels for it alone would. A
# batch's values, and what is made of them, should stay in the cache.
BATCHED_UP_TO, _BATCH_VALUES = 1 << 17, 1 << 19

# How many matrices a tensor is seen as, and the rows and columns of each.
Layout = tuple[int, int, int]


class Part:
    """The `size` entries of a tensor from `start` on. It is number `place` of `count` parts.

    Each of its segments takes `record_bytes` beyond its own. But if it has the tensor's own record
    to itself, its first lies there, and so `saved_bytes` are.
    """

    __slots__ = (
        "columns", "count", "dtype", "is_matrix", "log_energy", "number", "place", "prepared",
        "record_bytes", "rows", "saved_bytes", "size", "start", "survey", "undo", "values", "warm",
    )  # fmt: skip
    # Its place among all the parts under its budget, and its plain view's survey.
    number: int
    survey: list[float]

    def __init__(
        self, prepared: Prepared, start: int, rows: int, columns: int, is_matrix: bool
    ) -> None:
        self.prepared, self.start, self.rows, self.columns = prepared, start, rows, columns
        self.size, self.is_matrix, self.place, self.count = rows * columns, is_matrix, 0, 1
        values, context = prepared.entries.values, prepared.context
        whole = values.size == self.size
        self.values = values if whole else values[start : start + self.size]
        self.dtype, self.warm = context.dtype, WarmStart.of(prepared.state)
        number = (prepared.tied[-1] if prepared.tied else context).number
        self.record_bytes = HEADER_BYTES + len(varint(number))
        self.saved_bytes = self.record_bytes if whole and not prepared.patch else 0
        self.log_energy = -math.inf
        # Set while its values are overwritten with what some factors leave of them.
        self.undo: Callable[[], None] | None = None

    def restore(self) -> None:
        if self.undo:
            self.undo()
            self.undo = None

    @property
    def positions(self) -> Array | None:
        """None if the part is a range of a dense tensor."""
        positions = self.prepared.entries.positions
        return None if positions is None else positions[self.start : self.start + self.size]


@lru_cache(maxsize=1024)
def layouts_of(shape: tuple[int, ...]) -> Sequence[Layout]:
    """(First axis) by (the rest), and a stack of the last two axes' matrices if it could be one.
    The layout whose factors are the smaller share of its values comes first."""
    rows, columns = as_matrix(shape)
    layouts = [(1, rows, columns)]
    if len(shape) > 2 and min(shape[-2:]) >= _STACKED_FROM:
        layouts.append((math.prod(shape[:-2]), *shape[-2:]))  # type: ignore[arg-type]
    return sorted(layouts, key=factor_share) if rows and columns else layouts


def factor_share(layout: Layout) -> float:
    return 1 / layout[1] + 1 / layout[2]


def parts_of(prepared: Prepared, layout: Layout) -> list[Part]:
    count, rows, columns = layout
    size, positions = prepared.entries.values.size, prepared.entries.positions
    if not size:
        return []
    if positions is not None:
        parts = _of_entries(prepared, positions)
    elif min(rows, columns) < (4 if size > BATCHED_UP_TO else 2) or columns > MAX_ENTRIES:
        parts = _of_vector(prepared, size)
    elif count == 1:
        return [Part(prepared, 0, rows, columns, True)]
    else:
        parts = [Part(prepared, n * rows * columns, rows, columns, True) for n in range(count)]
    for place, part in enumerate(parts):
        part.place, part.count = place, len(parts)
    return parts


def _of_vector(prepared: Prepared, size: int) -> list[Part]:
    if size < (_RAGGED_FROM if size % _FOLD else _FOLD_FROM):
        return [Part(prepared, 0, 1, size, False)]
    rows, ragged = divmod(size, _FOLD)
    body = Part(prepared, 0, rows, _FOLD, False)
    return [body, Part(prepared, size - ragged, 1, ragged, False)] if ragged else [body]


def _of_entries(prepared: Prepared, positions: Array) -> list[Part]:
    """Each is as much as one segment can hold."""
    widest, edges = ENCODINGS[prepared.context.index_encoding].max_span, [0]
    while (at := edges[-1]) < positions.size:
        reach = min(int(positions[at]) + widest - 1, np.iinfo(positions.dtype).max)
        edges.append(min(at + MAX_ENTRIES, int(positions.searchsorted(reach, "right"))))
    return [Part(prepared, start, 1, end - start, False) for start, end in pairwise(edges)]


class Sized(Protocol):
    size: int
    dtype: DType


T = TypeVar("T", bound=Sized)


def in_batches(matrices: Sequence[T]) -> list[Sequence[T]]:
    """Each large one alone, and the small ones of a dtype together."""
    batches: list[Sequence[T]] = []
    filling: dict[DType, list[T]] = {}
    totals: dict[DType, int] = {}
    for one in matrices:
        if one.size > BATCHED_UP_TO:
            batches.append([one])
            continue
        dtype = one.dtype
        if totals.get(dtype, _BATCH_VALUES) >= _BATCH_VALUES:
            filling[dtype], totals[dtype] = [], 0
            batches.append(filling[dtype])
        filling[dtype].append(one)
        totals[dtype] += one.size
    return batches


def bands_of(rows: int, columns: int) -> list[int]:
    """The heights of as few bands of rows as can each be one segment."""
    count = -(-rows // (MAX_ENTRIES // columns))
    return [rows * (n + 1) // count - rows * n // count for n in range(count)]

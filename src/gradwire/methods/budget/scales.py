"""Row and column scales, and the entropy contexts that they pay for."""

import math

import numpy as np

from ..._kernels import native
from ...coders.rans import MAX_TABLES, Contexts
from ...dtypes import F32, U8, Array
from .model import BITS, ERRORS, notches_of, summed

# Scales more than this many notches below the greatest count as that low.
_DEPTH = 60
# Values this many notches below the step all round to zero, so their scales need not differ.
_SILENT = 7
# A context with fewer values than this cannot pay for its table.
_FEWEST = 400


class Side:
    """The scales of the rows, or of the columns: their notches from `lowest`, and how many of each."""

    __slots__ = ("counts", "lowest", "notches", "scales")

    def __init__(self, scales: Array) -> None:
        notches = notches_of(scales)
        self.scales, self.lowest = scales, max(int(notches.min()), int(notches.max()) - _DEPTH)
        self.notches = np.maximum(notches - self.lowest, 0)
        self.counts = np.bincount(self.notches).astype(np.float64)


class Scales:
    """A fit of |factor * value| ~ rows[y] * columns[x]. `largest` is in those units too."""

    def __init__(self, matrix: Array, factor: float, multipliers: Array | None = None) -> None:
        """`multipliers` scale each row further."""
        height, width = matrix.shape
        rows, columns = np.empty(height, F32), np.empty(2 * width, F32)
        self.largest = float(np.uint32(native.margins(matrix, factor, rows, columns)).view(F32))
        columns = columns[:width]
        # A line of a few values says more about those values than about its scale.
        if height < 4:
            rows[:], columns[:] = rows * columns.mean(), 1
        if width < 4:
            rows[:] = rows.mean()
        self.rows = Side(rows if multipliers is None else rows * multipliers)
        self.columns = Side(columns)
        self.counts = np.convolve(self.rows.counts, self.columns.counts)
        self.lowest = self.rows.lowest + self.columns.lowest

    def bits(self, first: int, length: int) -> Array:
        """For steps from notch `first` up."""
        return summed(BITS, self.counts, self.lowest, first, length)

    def errors(self, first: int, length: int) -> Array:
        squares = np.ldexp(self.counts, np.arange(self.counts.size, dtype=np.int32) + self.lowest)
        return summed(ERRORS, squares, self.lowest, first, length)

    def contexts(self, notch: float) -> Contexts | None:
        """Classes for whichever sides save more bits than they take, at this step."""
        step = round(notch)
        rows, row_unit = _classes(self.rows, self.columns, step)
        columns, column_unit = _classes(self.columns, self.rows, step)
        if not row_unit and not column_unit:
            return None
        # Sums keep their meaning only if both sides count in one unit.
        unit = min(filter(None, (row_unit, column_unit)))
        quiet = (step - _SILENT - rows[1] - columns[1]) // unit
        row_classes = rows[0] * (row_unit // unit)
        column_classes = columns[0] * (column_unit // unit)
        counts = np.convolve(np.bincount(row_classes), np.bincount(column_classes)).cumsum()
        floor = max(int(counts.searchsorted(_FEWEST)), quiet)
        top = int(counts.searchsorted(counts[-1] - _FEWEST / 4))
        floor = max(floor, top - MAX_TABLES + 1)
        if top <= floor:
            return None
        return Contexts(row_classes.astype(U8), column_classes.astype(U8), top - floor + 1, floor)


def _classes(side: Side, other: Side, step: int) -> tuple[tuple[Array, int], int]:
    """Each line's class and the notch of class 0; then the notches in a class, or 0 for no classes."""
    lines, size = side.notches.size, side.counts.size
    # What one line costs at each of this side's notches, given the other side's classes.
    costs = summed(BITS, other.counts, other.lowest, step - side.lowest - size + 1, size)[::-1]
    silent = min(int(costs.searchsorted(0.5)), size - 1)
    counts = side.counts[silent:].copy()
    counts[0] += side.counts[:silent].sum()
    present = counts[counts > 0]
    entropy = math.log2(lines) - float(present @ np.log2(present)) / lines
    # Knowing a scale saves about half of its variance in octaves, for each value that costs bits.
    busy = np.minimum(costs[silent:], other.notches.size) * counts
    weights = (busy + counts * (float(busy.sum()) / lines)) / 2
    total = float(weights.sum()) + 1e-9
    octaves = np.arange(counts.size) / 2
    mean = float(weights @ octaves) / total
    saved = total * 0.6 * min(float(weights @ (octaves - mean) ** 2) / total, 3)
    unit = 1 if total > 40 * lines else 2
    if saved < lines * (max(entropy - unit + 1, 0.5) + 0.6) + 400:
        return (np.zeros(lines, np.intp), side.lowest + silent + round(2 * mean)), 0
    return (np.maximum(side.notches - silent, 0) // unit, side.lowest + silent), unit

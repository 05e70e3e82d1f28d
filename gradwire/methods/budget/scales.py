"""Row and column scales, and the entropy contexts that they pay for."""

import numpy as np

from ..._kernels import native
from ...format.coders.rans import MAX_TABLES, Contexts
from ...tensors.dtypes import F32, U8, Array
from .model import BITS, ERRORS, convolved, summed, window

# About what the further tables cost.
_TABLE_BITS = 400
# Values this many notches below the step all round to zero, so their scales need not differ.
_SILENT = 7
# A context with fewer values than this cannot pay for its table.
_FEWEST = 400


class Side:
    """The scales of rows or of columns: their notches from `lowest`, and how many have each."""

    __slots__ = ("counts", "lowest", "notches", "scales")

    def __init__(self, scales: Array) -> None:
        self.scales, self.notches = scales, np.empty(scales.size, U8)
        counts = np.empty(native.LOG_SCALES)
        self.lowest, length = native.log_scales(scales, self.notches, counts)
        self.counts = counts[:length]

    def evenly(self, count: int) -> Array:
        """At most `count` lines, evenly through their order of scale, to stand for them all."""
        lines = self.notches.size
        count = min(count, lines)
        return self.notches.argsort(kind="stable")[
            np.arange(lines, 2 * count * lines, 2 * lines) // (2 * count)
        ]

    def weigh(self, other: "Side", step: int) -> tuple[int, int]:
        """The first notch worth telling apart, and how many notches a class should span; or, if
        classes would not pay, the typical notch and 0."""
        lines, size = self.notches.size, self.counts.size
        # What one line costs at each of this side's notches, given the other side's classes.
        costs = summed(BITS, other.counts, other.lowest, step - self.lowest - size + 1, size)
        found = native.weigh_classes(self.counts, costs, other.notches.size)
        first, entropy, busy, mean, variance = found
        # Knowing its scale saves a value about this share of the scales' variance, in bits.
        saved = busy * 0.15 * min(variance, 12)
        unit = 1 if busy > 40 * lines else 2
        if saved < lines * (max(entropy - unit + 1, 0.5) + 0.6) + _TABLE_BITS:
            return min(first + round(mean), size - 1), 0
        return first, unit

    def classes(self, first: int, span: int, unit: int) -> tuple[Array, Array]:
        """Each line's class, counted in `unit` notches; and how many lines have each."""
        classes, counts = np.empty(self.notches.size, U8), np.empty(native.LOG_SCALES)
        shifts = (span - 1, span - unit) if span else (8, 0)
        native.make_classes(self.notches, first, *shifts, classes, counts)
        return classes, counts


class Scales:
    """A fit of |factor * value| ~ rows[y] * columns[x]. `largest` is in those units too."""

    def __init__(self, matrix: Array, factor: float, multipliers: Array | None = None) -> None:
        """`multipliers` scale each row further."""
        height, width = matrix.shape
        rows, columns = np.empty(height, F32), np.empty(width, F32)
        scratch = np.empty(native.margins_scratch(width), F32)
        self.largest = native.margins(matrix, factor, rows, columns, scratch)
        # A line of a few values says more about those values than about its scale.
        if height < 4:
            columns[:] = 1
        if width < 4:
            rows[:] = rows.sum() / height
        self.rows = Side(rows if multipliers is None else rows * multipliers.astype(F32))
        self.columns = Side(columns)
        self.counts = convolved(self.rows.counts, self.columns.counts)
        self.lowest = self.rows.lowest + self.columns.lowest

    def bits(self, first: int, length: int) -> Array:
        """For steps from notch `first` up."""
        return summed(BITS, self.counts, self.lowest, first, length)

    def typical_bits(self, notch: int) -> float:
        """A value's bits, averaged over the bits spent: high if they go to a few busy lines."""
        bits = window(BITS, self.lowest, self.counts.size, notch, 1)[::-1]
        spent = self.counts * bits
        return float(spent @ bits) / (float(spent.sum()) + 1e-300)

    def errors(self, first: int, length: int) -> Array:
        squares = np.ldexp(self.counts, np.arange(self.counts.size, dtype=np.int32) + self.lowest)
        return summed(ERRORS, squares, self.lowest, first, length)

    def contexts(self, notch: float) -> Contexts | None:
        """Classes for whichever sides save more bits than they take, at this step."""
        step = round(notch)
        rows, columns = self.rows.weigh(self.columns, step), self.columns.weigh(self.rows, step)
        if not rows[1] and not columns[1]:
            return None
        # Sums keep their meaning only if both sides count in one unit.
        unit = min(filter(None, (rows[1], columns[1])))
        row_classes, row_counts = self.rows.classes(*rows, unit)
        column_classes, column_counts = self.columns.classes(*columns, unit)
        counts = convolved(row_counts, column_counts).cumsum()
        floor, top = counts.searchsorted((_FEWEST, counts[-1] - _FEWEST / 4)).tolist()
        quiet = (step - _SILENT - self.lowest - rows[0] - columns[0]) // unit
        floor = max(floor, quiet, top - MAX_TABLES + 1)
        return (
            Contexts(row_classes, column_classes, top - floor + 1, floor) if top > floor else None
        )

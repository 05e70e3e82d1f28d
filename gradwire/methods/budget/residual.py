"""The residual layer: a band of values at a time, rounded onto a grid and entropy-coded."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._kernels import native
from ...format.coders.rans import NO_CONTEXTS, Contexts, RansPlan
from ...format.coders.stored import SYMBOL_TYPES
from ...format.segment import EncodedSegment, Segment, write_segment
from ...format.values import Block, GridBlock
from ...format.wire.limits import MAX_ENTRIES
from ...tensors.dtypes import F32, F64, Array
from ...threads import run_in_order
from ..context import Context
from ..entries import Entries
from ..segments import cut, encode_segment
from .model import size_of
from .scales import Scales

# The grid's step as a share of the nominal one, the scale of z, and its cap (see grid_quantize.c).
# They minimize error + SLOPE * step^2 * bits, on normal and on Student's t values.
_ALONE = 0.96, 0.265, 1.15
_ON_TRELLIS = 0.60, 0.56, 2.0
_ON_BUSY_TRELLIS, _BUSY_FROM_BITS = (0.60, 0.42, 2.0), 1.4

# A trellis needs a few steps in each of its lanes to gain anything, and loses where bits are rare.
_TRELLIS_FROM_VALUES, _TRELLIS_FROM_BITS = 64, 0.4
# With one code in so many not zero, listing them may be smaller; and, but for contexts, surely is.
_MAYBE_SPARSE, _SURELY_SPARSE = 16, 256
_PROBE_VALUES = 1 << 13
_NORMAL_RANGE = {t.itemsize: (float(np.finfo(t).tiny), float(np.finfo(t).max)) for t in (F32, F64)}
# A flat tensor is folded into rows of this length, so that its scale can vary along it.
_FOLD, _FOLD_FROM = 64, 1 << 12


class Band:
    """Whole rows of the residual. Steps and errors are measured in `unit`.

    `positions` are the places of the values in the tensor, if they are not a run from `start`.
    """

    def __init__(
        self, matrix: Array, unit: float, start: int = 0, positions: Array | None = None
    ) -> None:
        self.matrix, self.unit, self.start, self.positions = matrix, unit, start, positions
        self.scales = Scales(matrix, 1 / unit)
        self._row_z: Array = 1 / np.maximum(self.scales.rows.scales, 2.0**-50)
        self._column_z: Array = 1 / np.maximum(self.scales.columns.scales, 2.0**-12)
        self._contexts: Contexts | None = None
        self._trellis, self._pricing = False, _ALONE
        self.alone = False
        # The last probe's notch, and the centroids and squared error that it found, in steps.
        self._probed: tuple[float, list[float], float] | None = None

    def choose(self, notch: float, trellis: bool) -> None:
        """Settles what does not change with small moves of the step."""
        size, self._probed = self.matrix.size, None
        suited = trellis and self.positions is None and size >= _TRELLIS_FROM_VALUES
        bits = self.scales.typical_bits(round(notch)) if suited else 0
        self._trellis, self._pricing = bits > _TRELLIS_FROM_BITS, _ALONE
        if self._trellis:
            self._pricing = _ON_BUSY_TRELLIS if bits > _BUSY_FROM_BITS else _ON_TRELLIS
        if self.positions is None and size >= _FOLD_FROM:
            self._contexts = self.scales.contexts(notch)

    def _round(self, notch: float, rows: Array | None = None) -> tuple[GridBlock, float]:
        """The whole band, or a probe of these rows; and the error of the whole."""
        matrix, row_z, contexts = self.matrix, self._row_z, self._contexts
        if rows is not None:
            matrix, row_z = matrix[rows], row_z[rows]
            contexts = contexts and contexts._replace(
                row_classes=np.asarray(contexts.row_classes)[rows]
            )
        share, price, cap = self._pricing
        least, most = _NORMAL_RANGE[matrix.itemsize]
        # Finer steps than this are beyond float32's arithmetic.
        step = max(size_of(notch) * share, self.scales.largest * 2.0**-23)
        stored = float(matrix.dtype.type(min(max(step * self.unit, least), most)))
        step = stored / self.unit
        width = int(2 * self.scales.largest / step + 4).bit_length()
        codes = np.empty(matrix.size, SYMBOL_TYPES[width])
        priced: Array = row_z * (min(step, 2.0**20) * price)
        # A probe at about this step has measured all that is needed.
        known = self._probed if self._probed and abs(notch - self._probed[0]) < 0.3 else None
        sums = native.grid_quantize(
            matrix, stored, self._trellis, priced, self._column_z, cap, codes, not known
        )
        if known:
            _, levels, error = known
        else:
            # A centroid takes 32 bits, which are worth about six squared steps.
            levels, error = _centroids(sums, 6 / share**2 * min(1, matrix.size / 4096))
            error *= self.matrix.size / matrix.size
        if rows is not None:
            self._probed = notch, levels, error
        magnitudes = np.array([min(level * stored, most) for level in (1, *levels)], matrix.dtype)
        return GridBlock(
            codes.size, magnitudes, self._trellis, codes, contexts
        ), error * step * step

    def probe(self, notch: float, share: int) -> tuple[float, float] | None:
        """Bytes and error, from about one row in `share`. None if the band is too small."""
        height, size = len(self.matrix), self.matrix.size
        count = max(height // share, -(-_PROBE_VALUES * height // size))
        if 3 * count > height:
            return None
        block, error = self._round(notch, self.scales.rows.evenly(count))
        codes = np.asarray(block.codes)
        plan = RansPlan(codes, native.symbol_width(codes), True, block.contexts or NO_CONTEXTS)
        # Tables and classes do not grow with the rows. A table's entry takes about five bits, and
        # makes a sample look one bit cheaper than it is.
        tables = plan.table_entries * 0.6
        sides = sum(self.matrix.shape) * 0.25 if block.contexts else 0
        return max(plan.size - tables, 0) * height / count + 2 * tables + sides, error

    def code(
        self, notch: float, layer: int, context: Context
    ) -> tuple[list[EncodedSegment], float]:
        """Written segments, dense or sparse as they turn out smaller, and the error."""
        block, error = self._round(notch)
        codes = np.asarray(block.codes)
        if not native.symbol_width(codes):
            return [], error
        choices, busy = [], codes.size if self._trellis else np.count_nonzero(codes)
        if self.positions is None and (self._contexts or _SURELY_SPARSE * busy > codes.size):
            dense = Segment(layer, self.start, codes.size, None, block)
            choices.append([write_segment(dense, context.size, context.coder)])
        if not choices or _MAYBE_SPARSE * busy < codes.size:
            places = (codes != 0).nonzero()[0]
            positions = places + self.start if self.positions is None else self.positions[places]
            entries, listed = Entries(codes[places], positions), GridCodes(block.magnitudes)
            plans = cut(layer, entries, listed, context, 1 << 19, self.alone)
            choices.append([encode_segment(plan, context) for plan in plans])
        return min(choices, key=lambda segments: sum(one.size for one in segments)), error


class GridCodes(NamedTuple):
    """For values that are a grid's codes already."""

    magnitudes: Array

    def round(self, values: Array, offset: int, context: Context) -> Block:
        return GridBlock(values.size, self.magnitudes, False, values)


def _centroids(sums: native.GridErrors, worth: float) -> tuple[list[float], float]:
    """The means of the first levels, as far as each saves `worth`; and the error that is left."""
    error, levels = sums.squared_error, []
    for level, count, total in zip((1, 2, 3), sums[1:4], sums[4:], strict=True):
        shift = total / count if count else 0.0
        if shift * total < worth and (level > 1 or not count):
            break
        levels.append(level + shift)
        error -= shift * total
    return levels, max(error, 0.0)


def bands_of(entries: Entries, columns: int | None, unit: float, threads: int) -> list[Band]:
    """`columns` is None for a tensor that is no matrix."""
    values, positions = entries.values, entries.positions
    if columns is None:
        columns = _FOLD if values.size >= _FOLD_FROM else values.size
    rows = values.size // columns
    count = -(-rows // (MAX_ENTRIES // columns))
    edges = [rows * n // count * columns for n in range(count + 1)]
    parts = [(start, end, columns) for start, end in pairwise(edges)]
    if edges[-1] < values.size:
        parts.append((edges[-1], values.size, values.size - edges[-1]))
    tasks = [
        partial(
            Band,
            values[a:b].reshape(-1, width),
            unit,
            a,
            None if positions is None else positions[a:b],
        )
        for a, b, width in parts
    ]
    bands = list(run_in_order(tasks, threads))
    bands[0].alone = len(bands) == 1
    return bands

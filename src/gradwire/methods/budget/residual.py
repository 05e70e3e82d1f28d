"""The residual layer: a band of values at a time, rounded onto a grid and entropy-coded."""

import numpy as np

from ..._kernels import native
from ...coders.rans import NO_CONTEXTS, Contexts, RansPlan
from ...coders.stored import SYMBOL_TYPES
from ...dtypes import F32, Array
from ...layers.segment import Segment
from ...values import Block, GridBlock
from ...wire.limits import MAX_ENTRIES
from ..job import Context, Entries
from ..layout import cut
from .model import size_of
from .scales import Scales

# The grid's step as a share of the nominal one, and what a level costs (see grid_quantize.c). They
# minimize error + 0.1155 step^2 * bits, the slope of a uniform quantizer, on normal and on t values.
_ALONE = 0.974, np.array([0.001, 0.062, 1.6], F32)
_ON_TRELLIS = 0.62, np.array([0.075, 0.26, 4.4], F32)

# A trellis needs a few steps in each of its lanes to gain anything, and a few bits a value.
_TRELLIS_FROM_VALUES, _TRELLIS_FROM_BITS = 64, 0.03
_PROBE_VALUES = 1 << 14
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
        self._row_z = 1 / np.maximum(self.scales.rows.scales, 2.0**-50)
        self._column_z = 1 / np.maximum(self.scales.columns.scales, 2.0**-12)
        self._contexts: Contexts | None = None
        self._trellis = False

    def choose(self, notch: float, trellis: bool) -> None:
        """Settles what does not change with small moves of the step."""
        size = self.matrix.size
        self._trellis = trellis and self.positions is None and size >= _TRELLIS_FROM_VALUES
        if self._trellis:
            self._trellis = float(self.scales.bits(round(notch), 1)[0]) > _TRELLIS_FROM_BITS * size
        if self.positions is None and size >= _FOLD_FROM:
            self._contexts = self.scales.contexts(notch)

    def _round(self, notch: float, rows: Array | slice) -> tuple[GridBlock, float]:
        matrix = self.matrix[rows]
        share, prices = _ON_TRELLIS if self._trellis else _ALONE
        # Finer steps than this are beyond float32's arithmetic, and smaller ones subnormal.
        step = max(size_of(notch) * share, self.scales.largest * 2.0**-23)
        limits = np.finfo(matrix.dtype)
        stored = float(
            matrix.dtype.type(min(max(step * self.unit, float(limits.tiny)), float(limits.max)))
        )
        step = stored / self.unit
        codes = np.empty(
            matrix.size, SYMBOL_TYPES[int(2 * self.scales.largest / step + 4).bit_length()]
        )
        sums, row_z = np.zeros(7), self._row_z[rows] * F32.type(min(step, 2.0**20))
        native.grid_quantize(
            matrix, stored, self._trellis, row_z, self._column_z, prices, codes, sums
        )
        error, *found = sums.tolist()
        magnitudes = [stored]
        for level, count, total in zip((1, 2, 3), found, found[3:], strict=False):
            # A centroid takes 32 bits, which are worth about six squared steps.
            shift = total / count if count else 0.0
            if shift * total < 6 / share**2 * min(1, matrix.size / 4096) and (
                level > 1 or not count
            ):
                break
            magnitudes.append(min((level + shift) * stored, float(limits.max)))
            error -= shift * total
        contexts = self._contexts
        if contexts and not isinstance(rows, slice):
            contexts = contexts._replace(row_classes=np.asarray(contexts.row_classes)[rows])
        block = GridBlock(
            codes.size, np.array(magnitudes, matrix.dtype), self._trellis, codes, contexts
        )
        return block, max(error, 0.0) * step * step

    def probe(self, notch: float, share: int) -> tuple[float, float] | None:
        """Bytes and error, from about one row in `share`. None if the band is too small to sample."""
        height, size = len(self.matrix), self.matrix.size
        count = max(height // share, -(-_PROBE_VALUES * height // size))
        if 3 * count > height:
            return None
        # Evenly through the rows in order of scale, so that the sample has its due of each.
        order = self.scales.rows.scales.argsort(kind="stable")
        rows = order[(2 * np.arange(count) + 1) * height // (2 * count)]
        block, error = self._round(notch, rows)
        codes = np.asarray(block.codes)
        plan = RansPlan(codes, native.symbol_width(codes), True, block.contexts or NO_CONTEXTS)
        sides = sum(self.matrix.shape) * 0.25 if block.contexts else 0
        return plan.size * height / count + sides, error * height / count

    def code(self, notch: float, layer: int, context: Context) -> tuple[list[Segment], float]:
        """Written segments, dense or sparse as they turn out smaller, and the error."""
        block, error = self._round(notch, slice(None))
        codes = np.asarray(block.codes)
        count = np.count_nonzero(codes)
        if not count:
            return [], error
        choices = []
        if self.positions is None:
            choices.append(written([Segment(layer, self.start, codes.size, None, block)], context))
        if not choices or (not self._trellis and 16 * count < codes.size):
            places = np.flatnonzero(codes)
            positions = places + self.start if self.positions is None else self.positions[places]

            def listed(part: Array, start: int) -> Block:
                return GridBlock(part.size, block.magnitudes, False, part)

            makers = cut(layer, Entries(codes[places], positions), listed, context, 1 << 19)
            choices.append(written([make() for make in makers], context))
        return min(
            choices, key=lambda segments: sum(sum(map(len, s.written or ())) for s in segments)
        ), error


def written(segments: list[Segment], context: Context) -> list[Segment]:
    for segment in segments:
        segment.written = segment.write(context.size, context.coder)
    return segments


def bands_of(entries: Entries, columns: int | None, unit: float) -> list[Band]:
    """`columns` is None for a tensor that is no matrix."""
    values, positions = entries.values, entries.positions
    if columns is None:
        columns = _FOLD if values.size >= _FOLD_FROM else values.size
    rows = values.size // columns
    count = -(-rows // (MAX_ENTRIES // columns))
    edges = [rows * n // count * columns for n in range(count + 1)]
    parts = [(start, end, columns) for start, end in zip(edges, edges[1:], strict=False)]
    if edges[-1] < values.size:
        parts.append((edges[-1], values.size, values.size - edges[-1]))
    return [
        Band(values[a:b].reshape(-1, width), unit, a, None if positions is None else positions[a:b])
        for a, b, width in parts
    ]
